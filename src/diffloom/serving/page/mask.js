// The inpainting editor: the input image, and the mask's brush strokes. Positions and widths are fractions of the image's sides.

import { byId, chosenModel, state, update, watch } from "./state.js";

const LONGEST_SIDE = 1024;
const MOVES = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const [source, mask, cursor, brush] = ["source", "mask", "cursor", "brush"].map(byId);
const pen = mask.getContext("2d", { willReadFrequently: true });
let position = [0.5, 0.5];

// The mask is striped in two colours, so that it shows on any image.
const stripes = (() => {
  const context = new OffscreenCanvas(24, 24).getContext("2d");
  for (const [colour, height] of [["#ff1f8e", 24], ["#3a0020", 8]]) {
    context.fillStyle = colour;
    context.fillRect(0, 0, 24, height);
  }
  const pattern = pen.createPattern(context.canvas, "repeat");
  pattern.setTransform(new DOMMatrix().rotate(-45));
  return pattern;
})();

function paint(context, strokes, style) {
  context.clearRect(0, 0, mask.width, mask.height);
  for (const { points, width, erases, clears } of strokes) {
    if (clears) context.clearRect(0, 0, mask.width, mask.height);
    Object.assign(context, { lineWidth: width * mask.width, lineCap: "round", lineJoin: "round", strokeStyle: style, fillStyle: style });
    context.globalCompositeOperation = erases ? "destination-out" : "source-over";
    const [line, dot] = [new Path2D(), new Path2D()];
    for (const [x, y] of points) line.lineTo(x * mask.width, y * mask.height);
    for (const [x, y] of points.slice(0, 1)) dot.arc(x * mask.width, y * mask.height, context.lineWidth / 2, 0, 2 * Math.PI);
    context.stroke(line);
    context.fill(dot);
  }
}

watch((changed) => {
  if (changed("upload") && state.upload) {
    const { bitmap } = state.upload;
    const scale = LONGEST_SIDE / Math.max(bitmap.width, bitmap.height);
    for (const canvas of [source, mask]) {
      [canvas.width, canvas.height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(side * scale)));
    }
    source.getContext("2d").drawImage(bitmap, 0, 0, source.width, source.height);
  }
  if (changed("upload", "strokes")) paint(pen, state.strokes, stripes);
  const tasks = chosenModel()?.tasks ?? [];
  const paints = tasks.includes("inpaint");
  byId("editor").hidden = !state.upload;
  for (const element of [mask, byId("tools"), brush.parentNode]) element.hidden = !paints;
  const withoutMask = tasks.includes("animate") ? "This image becomes the first frame." : "The whole image will change.";
  byId("how").textContent = paints ? "Paint the area to change, or paint nothing to change the whole image. Arrow keys and Space paint too." : withoutMask;
  byId("erase").ariaPressed = String(state.erases);
  byId("undo").disabled = !state.strokes.length;
});

export async function setInputImage(blob) {
  const bitmap = await createImageBitmap(blob).catch(() => Promise.reject(new Error("This browser cannot read that image. Choose a PNG, JPEG or WebP.")));
  // Clear the size, since one that was meant for another image would distort this one.
  update({ upload: { blob, bitmap }, strokes: [], erases: false, fields: { ...state.fields, size: "" } });
}

// Return the mask as OpenAI's API takes it: transparent where the image is to change.
export function paintedMask() {
  const [strokes, sheet] = [0, 1].map(() => new OffscreenCanvas(mask.width, mask.height).getContext("2d"));
  paint(strokes, state.strokes, "#000");
  sheet.fillRect(0, 0, mask.width, mask.height);
  sheet.globalCompositeOperation = "destination-out";
  sheet.drawImage(strokes.canvas, 0, 0);
  return sheet.canvas.convertToBlob();
}

const begin = (...points) => update({ strokes: [...state.strokes, { points, width: brush.value / 100, erases: state.erases, leavesPaint: true }] });
const amend = (changes) => update({ strokes: state.strokes.with(-1, { ...state.strokes.at(-1), ...changes }) });
function end() {
  const pixels = pen.getImageData(0, 0, mask.width, mask.height).data;
  if (state.strokes.length) amend({ leavesPaint: pixels.some((value, index) => index % 4 === 3 && value === 255) });
}

function moveCursor(next) {
  position = next;
  Object.assign(cursor.style, { left: `${100 * position[0]}%`, top: `${100 * position[1]}%`, width: `${brush.value}%` });
}

function positionOf(event) {
  const box = mask.getBoundingClientRect();
  return [(event.clientX - box.left) / box.width, (event.clientY - box.top) / box.height];
}

mask.onpointerdown = (event) => {
  if (event.button || !event.isPrimary) return;
  mask.setPointerCapture(event.pointerId);
  moveCursor(positionOf(event));
  begin(position);
};
mask.onpointermove = (event) => {
  moveCursor(positionOf(event));
  if (mask.hasPointerCapture(event.pointerId) && state.strokes.length) amend({ points: [...state.strokes.at(-1).points, position] });
};
mask.onlostpointercapture = end;
mask.onfocus = () => moveCursor(position);
const undo = () => update({ strokes: state.strokes.slice(0, -1) });
mask.onkeydown = (event) => {
  if (event.key === "z" && (event.ctrlKey || event.metaKey)) return undo();
  const move = event.key === " " ? [0, 0] : MOVES[event.key];
  const before = position;
  if (!move) return;
  event.preventDefault();
  moveCursor(position.map((value, axis) => Math.min(1, Math.max(0, value + 0.04 * move[axis]))));
  if (event.key !== " " && !event.shiftKey) return;
  begin(before, position);
  end();
};
byId("undo").onclick = undo;
byId("erase").onclick = () => update({ erases: !state.erases });
byId("clear").onclick = () => update({ strokes: [...state.strokes, { points: [], width: 0, clears: true }] });
byId("remove").onclick = () => update({ upload: null, strokes: [] });
