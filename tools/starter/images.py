"""The starter's subjects, backgrounds and training images, drawn from the Noto Color Emoji font."""

import json
import unicodedata

from PIL import Image, ImageDraw, ImageFont, ImageOps

SIDE = 64
SIZES = (44, 52, 60)
# A size and a corner. Corners are whole latent pixels apart, so a subject is learnt once a size, not once a place.
PLACES = {
    "middle": (60, (2, 2)),
    "top left": (44, (2, 2)),
    "top right": (44, (18, 2)),
    "bottom left": (44, (2, 18)),
    "bottom right": (44, (18, 18)),
}
BACKGROUNDS = {
    "red": (214, 58, 58),
    "green": (70, 170, 90),
    "blue": (66, 126, 222),
    "yellow": (250, 222, 96),
    "purple": (140, 84, 190),
    "white": (246, 246, 246),
}
# Each is its character's name in Unicode. The first ones have FACE after it there.
_FACES = "fox cat dog panda frog lion pig monkey tiger cow mouse rabbit bear unicorn robot clown"
_OTHERS = """koala chicken penguin owl duck butterfly snail honeybee turtle snake octopus crab fish dolphin whale
elephant horse sheep hedgehog flamingo parrot peacock sauropod cactus mushroom sunflower tulip rose rainbow fire
snowman snowflake cloud droplet banana watermelon grapes strawberry cherries pineapple lemon pear peach avocado carrot
broccoli aubergine hamburger doughnut cookie croissant pretzel taco lollipop cupcake rocket airplane helicopter
tractor bus taxi ambulance sailboat anchor tent crown guitar trumpet violin trophy balloon bell key hammer camera
umbrella ghost skull bomb magnet hourglass telescope ring jeans"""
_NAMES = {face: f"{face} face" for face in _FACES.split()} | {name: name for name in _OTHERS.split()}
SUBJECTS = list(_NAMES)

# The font holds bitmaps of this one size.
_FONT_SIZE = 109


def prompt_of(subject, background=None, place=None):
    article = "" if subject in ("grapes", "cherries", "jeans") else "an " if subject[0] in "aeiou" else "a "
    where = f" in the {place}" if place else ""
    return f"{article}{subject}{where}" + (f" on a {background} background" if background else "")


def held_out_background(subject, among=SUBJECTS):
    """The one background on which the denoiser never sees this subject."""
    return list(BACKGROUNDS)[among.index(subject) % len(BACKGROUNDS)]


def read_glyphs(font_path):
    font, glyphs = ImageFont.truetype(font_path, _FONT_SIZE), {}
    for subject, name in _NAMES.items():
        canvas = Image.new("RGBA", (136, 136))
        ImageDraw.Draw(canvas).text((0, 4), unicodedata.lookup(name), font=font, embedded_color=True)
        # Drawing on nothing leaves colours multiplied by their opacity.
        glyphs[subject] = Image.frombytes("RGBa", canvas.size, canvas.tobytes()).convert("RGBA").crop((4, 4, 132, 132))
    return glyphs


def compose(glyph, colour, size, corner):
    image, scaled = Image.new("RGB", (SIDE, SIDE), colour), glyph.resize((size, size), Image.Resampling.LANCZOS)
    image.paste(scaled, corner, scaled)
    return image


def write_dataset(glyphs, folder):
    """A caption that names no place means the middle. Left to guess, so small a denoiser blends the places."""
    folder.mkdir(parents=True)
    rows = []
    for subject, glyph in glyphs.items():
        for background in (name for name in BACKGROUNDS if name != held_out_background(subject)):
            captioned = [(place, prompt_of(subject, background, place)) for place in PLACES]
            captioned += [("middle", prompt_of(subject, background))] * 5
            for copy, (place, text) in enumerate([*captioned, ("middle", prompt_of(subject))]):
                name = f"{subject}-{background}-{copy}.png"
                compose(glyph, BACKGROUNDS[background], *PLACES[place]).save(folder / name)
                rows.append({"file_name": name, "text": text})
    (folder / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def tinted(glyph, dark, middle, light):
    toned = ImageOps.colorize(ImageOps.grayscale(glyph), dark, light, middle)
    toned.putalpha(glyph.getchannel("A"))
    return toned


def draw_for_autoencoder(glyphs, chance):
    """Mostly what the denoiser will generate. The rest has other colours and lines, so that styles can be learnt."""

    def any_colour(least=0, most=255):
        return tuple(chance.randint(least, most) for _ in "rgb")

    glyph = glyphs[chance.choice(SUBJECTS)]
    if chance.random() < 0.6:
        colour, size = chance.choice(list(BACKGROUNDS.values())), chance.choice(SIZES)
        return compose(glyph, colour, size, tuple(chance.randrange(2, SIDE - size, 8) for _ in "xy"))
    if chance.random() < 0.7:
        middle = chance.choice([any_colour(), (128, 128, 128), (225, 165, 40), (160, 115, 75)])
        glyph = tinted(glyph, any_colour(0, 50), middle, any_colour(200))
    size = chance.randint(36, 60)
    corner = tuple(chance.randint(0, SIDE - size) for _ in "xy")
    image = compose(glyph, any_colour(0, chance.choice([50, 255, 255])), size, corner)
    if chance.random() < 0.5:
        inset = chance.randint(0, 2)
        box = inset, inset, SIDE - 1 - inset, SIDE - 1 - inset
        ImageDraw.Draw(image).rounded_rectangle(box, chance.randint(0, 12), None, any_colour(), chance.randint(1, 4))
    return image
