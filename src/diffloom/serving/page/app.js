import { ask, draw, recordOf } from "./api.js";
import { forget, remember, remembered } from "./history.js";
import { clearMask, paintedMask, picture, setPicture } from "./mask.js";

const PREVIEWS = 8;
const byId = (id) => document.getElementById(id);
const make = (tag, properties, ...children) => {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
};
const form = byId("settings");
const sliders = new Map();
let [running, shown, previewUrl, folded] = [null, null, null, []];

function say(text, isError = false) {
  byId("status").textContent = text;
  byId("status").classList.toggle("error", isError);
}

const reporting = (work) => async (event) => {
  try {
    await work(event);
  } catch (error) {
    if (error.status === 401) byId("login").hidden = false;
    if (error.status === 401 && !sessionStorage.getItem("key")) return byId("key").focus();
    say(error.name === "AbortError" ? "Cancelled." : error.message, error.name !== "AbortError");
  }
};

async function connect() {
  const [model, ...adapters] = (await (await ask("v1/models")).json()).data;
  byId("login").hidden = true;
  byId("model").textContent = model.id;
  byId("draw").disabled = false;
  folded = model.folded;
  byId("input").hidden = model.tasks.every((task) => task === "text");
  for (const [name, value] of Object.entries(model.defaults)) form.elements[name].placeholder = value ?? "";
  if (form.scheduler.length === 1) form.scheduler.append(...model.schedulers.map((name) => new Option(name)));
  const names = adapters.map((each) => each.id);
  for (const [name, slider] of sliders) {
    if (!names.includes(name) && sliders.delete(name)) slider.parentNode.remove();
  }
  for (const name of names.filter((each) => !sliders.has(each))) {
    const output = make("output", { value: "off", ariaHidden: "true" });
    const slider = make("input", { type: "range", min: -1, max: 2, step: 0.05, value: 0 });
    slider.oninput = () => (output.value = Number(slider.value) || "off");
    sliders.set(name, slider);
    byId("sliders").append(make("label", {}, make("span", {}, name), slider, output));
  }
  byId("no-adapters").hidden = names.length > 0;
}

function display(url, alt) {
  Object.assign(byId("picture"), { src: url, alt, hidden: !url });
  byId("empty").hidden = Boolean(url);
}

function show(entry) {
  shown = entry;
  display(entry?.url ?? "", entry?.record.prompt ?? "");
  byId("actions").hidden = !entry;
  for (const button of byId("history").children) button.ariaCurrent = String(button === entry?.button);
  if (!entry) return;
  const { seed, width, height, steps, prompt } = entry.record;
  Object.assign(byId("download"), { href: entry.url, download: `diffloom-${seed}.png` });
  say(`${prompt} · seed ${seed} · ${width}x${height} · ${steps} steps`);
}

async function addToHistory(entry) {
  Object.assign(entry, { url: URL.createObjectURL(entry.blob), record: await recordOf(entry.blob) });
  entry.button = make("button", { onclick: () => show(entry) }, make("img", { src: entry.url, alt: entry.record.prompt, loading: "lazy" }));
  byId("history").prepend(entry.button);
  return entry;
}

async function submit() {
  const given = [...new FormData(form)].filter(([name, value]) => value !== "" && (name !== "strength" || picture));
  const lora = [...sliders].map(([name, slider]) => ({ name, scale: Number(slider.value) })).filter((each) => each.scale);
  const fields = { ...Object.fromEntries(given), lora, stream: true, partial_images: PREVIEWS };
  const [shares, finished] = [Array(Number(fields.n ?? 1)).fill(0), new Set()];
  running = new AbortController();
  [byId("draw").ariaDisabled, byId("cancel").disabled, byId("progress").value] = ["true", false, 0];
  say("Waiting…");
  try {
    for await (const { index, share, blob, isFinal } of draw(fields, picture, picture && (await paintedMask()), running.signal)) {
      shares[index] = isFinal ? 1 : (share ?? shares[index]);
      byId("progress").value = shares.reduce((sum, each) => sum + each) / shares.length;
      if (isFinal) {
        finished.add(index);
        // A browser may refuse to store it, and the picture must still be shown.
        show(await addToHistory(await remember(blob).catch(() => ({ blob }))));
      } else if (blob && index === shares.findIndex((_, each) => !finished.has(each))) {
        URL.revokeObjectURL(previewUrl);
        display((previewUrl = URL.createObjectURL(blob)), "A preview");
        byId("actions").hidden = true;
      } else if (byId("status").textContent === "Waiting…") say("Drawing…");
    }
    if (finished.size < shares.length) throw new Error("The server went away.");
  } finally {
    running = null;
    [byId("draw").ariaDisabled, byId("cancel").disabled, byId("progress").value] = [null, true, 0];
    show(shown);
    byId("stage").scrollIntoView({ block: "nearest" });
  }
}

function restore(record) {
  const values = {
    prompt: record.prompt,
    negative_prompt: record.negative,
    seed: record.seed,
    size: record.width && `${record.width}x${record.height}`,
    num_inference_steps: record.steps,
    guidance_scale: record.guidance,
    // Where these are off, the pipeline of another task may refuse them.
    true_cfg_scale: record.true_cfg > 1 || form.true_cfg_scale.placeholder > 1 ? record.true_cfg : "",
    guidance_rescale: record.guidance_rescale || "",
    strength: record.strength,
    prompt_syntax: record.prompt_syntax,
    scheduler: [...form.scheduler].some((each) => each.value === record.scheduler) ? record.scheduler : "",
    n: "",
  };
  for (const [name, value] of Object.entries(values)) form.elements[name].value = value ?? "";
  const nameOf = (path) => (sliders.has(path) ? path : path.split(/[\\/]/).pop().replace(/\.safetensors$/, ""));
  // Those that the prompt names, or that the server has folded in, would otherwise count twice.
  const isInPrompt = (name) => record.prompt_syntax === "a1111" && [":", ">"].some((end) => record.prompt.includes(`<lora:${name}${end}`));
  const scales = new Map();
  for (const [list, sign] of [[record.adapters ?? [], 1], [folded, -1]]) {
    for (const [name, scale] of list.map((each) => [nameOf(each.path), each.scale])) {
      if (!isInPrompt(name)) scales.set(name, (scales.get(name) ?? 0) + sign * scale);
    }
  }
  for (const [name, slider] of sliders) {
    const scale = scales.get(name) ?? 0;
    const isOnGrid = Math.abs(scale * 20 - Math.round(scale * 20)) < 1e-9;
    Object.assign(slider, { min: Math.min(-1, Math.floor(scale)), max: Math.max(2, scale), step: isOnGrid ? 0.05 : "any", value: scale });
    slider.oninput();
  }
  const missing = [...scales.keys()].filter((name) => scales.get(name) && !sliders.has(name));
  const notes = [missing.length && `This server has no adapter ${missing.join(", ")}.`, record.inputs && "It was made from a picture, which you must give again."];
  say(["Settings restored.", ...notes.filter(Boolean)].join(" "));
}

form.onsubmit = reporting(async (event) => {
  event.preventDefault();
  if (!running) await submit();
});
byId("login").onsubmit = reporting(async (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim());
  say("");
  await connect();
});
byId("cancel").onclick = () => running?.abort();
byId("clear").onclick = clearMask;
byId("remove").onclick = () => setPicture(null).then(() => (byId("file").value = ""));
byId("file").onchange = reporting((event) => setPicture(event.target.files[0] ?? null));
byId("restore").onchange = reporting(async (event) => event.target.files[0] && restore(await recordOf(event.target.files[0])));
byId("reuse").onclick = () => restore(shown.record);
byId("change").onclick = reporting(() => setPicture(shown.blob).then(() => byId("mask").focus()));
byId("forget").onclick = reporting(async () => {
  if (shown.id) await forget(shown.id);
  shown.button.remove();
  URL.revokeObjectURL(shown.url);
  show(null);
  say("");
  byId("history").firstChild?.click();
});
document.onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
};
document.ondragover = (event) => event.preventDefault();
document.ondrop = reporting(async (event) => {
  const [file] = event.dataTransfer.files;
  if (!file) return;
  event.preventDefault();
  await (byId("input").contains(event.target) ? setPicture(file) : recordOf(file).then(restore));
});
window.onfocus = reporting(connect); // Adapters may have appeared meanwhile.

await reporting(connect)();
await reporting(async () => {
  for (const entry of await remembered()) await addToHistory(entry);
})();
