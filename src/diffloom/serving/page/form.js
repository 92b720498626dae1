// The settings form: rendering it from the state, and turning it into a request.

import { lorasOf, byId, chosenModel, isVideoModel, make, state, task, update, watch } from "./state.js";

const form = byId("settings");
const controls = [...form.elements].filter((element) => element.name);
// Each of these fields is sent only if the field that it depends on is set.
const DEPENDS_ON = { hires_strength: "hires_scale", hires_steps: "hires_scale", padding: "only_masked" };
const labelOf = (control) => control.closest("label").firstChild.textContent.trim();

// Return whether the chosen model takes this control's field for the present task.
function isOffered(control) {
  const model = chosenModel();
  const { optional } = control.closest("label").dataset;
  if (control.name === "model") return state.models.length > 1;
  if (["n", "prompt_syntax"].includes(control.name)) return !isVideoModel();
  if (control.name === "task") return task() !== "inpaint" && ["edit", "redraw"].every((name) => model?.tasks.includes(name));
  return optional === undefined || Boolean(model?.fields[task()]?.includes(optional || control.name));
}

function renderSliders(model) {
  const names = lorasOf(model);
  const list = byId("sliders");
  if (JSON.stringify(names) !== list.dataset.names) {
    list.dataset.names = JSON.stringify(names);
    list.replaceChildren(
      ...names.map((name) => {
        const oninput = (event) => update({ scales: new Map(state.scales).set(name, Number(event.target.value)) });
        return make("label", {}, make("span", {}, name), make("input", { type: "range", oninput }), make("output", { ariaHidden: "true" }));
      }),
    );
  }
  names.forEach((name, index) => {
    const scale = state.scales.get(name) ?? 0;
    const [, slider, output] = list.children[index].children;
    const step = Math.abs(scale * 20 - Math.round(scale * 20)) < 1e-9 ? 0.05 : "any";
    Object.assign(slider, { min: Math.min(-1, Math.floor(scale)), max: Math.max(2, scale), step, value: scale });
    output.value = scale || "off";
  });
  byId("no-loras").hidden = names.length > 0;
}

function setOptions(select, options) {
  if (options.map((option) => option.value).join() !== [...select].map((option) => option.value).join()) select.replaceChildren(...options);
}

watch((changed) => {
  if (!changed("models", "loras", "fields", "scales", "upload", "strokes")) return;
  const model = chosenModel();
  setOptions(form.model, state.models.map(({ id }) => new Option(id, id)));
  setOptions(form.scheduler, [new Option("the model's", ""), ...(model?.schedulers ?? []).map((name) => new Option(name))]);
  for (const control of controls) {
    const value = control.name === "model" ? (model?.id ?? "") : (state.fields[control.name] ?? "");
    if (control.type === "checkbox") control.checked = Boolean(value);
    else if (control.value !== String(value)) control.value = value;
    if (model && control.name in model.defaults) control.placeholder = model.defaults[control.name] ?? "";
    const followsPreset = ["num_inference_steps", "guidance_scale"].includes(control.name) && [...state.scales.values()].some(Boolean);
    if (model && followsPreset) control.placeholder += ", or the LoRA's";
    control.closest("label").hidden = !isOffered(control);
    const isUnused = (control.name in DEPENDS_ON && !state.fields[DEPENDS_ON[control.name]]) || (task() === "text" && byId("editor").contains(control));
    control.disabled = !isOffered(control) || isUnused;
  }
  if (["redraw", "edit", "animate"].includes(task()) || (task() === "inpaint" && !state.fields.only_masked)) form.size.placeholder = "the image's";
  byId("input").hidden = !model || model.tasks.every((name) => name === "text");
  renderSliders(model);
});

form.oninput = ({ target }) => {
  if (!target.name) return;
  const value = target.type === "checkbox" ? target.checked || "" : target.value;
  // Another model has other schedulers and LoRAs.
  if (target.name === "model") update({ fields: { ...state.fields, model: value, scheduler: "" }, scales: new Map() });
  else update({ fields: { ...state.fields, [target.name]: value } });
};
form.addEventListener("invalid", ({ target }) => reveal(target), true);

function reveal(control) {
  const details = control.closest("details");
  if (details) details.open = true;
}

export function requestFields() {
  const given = controls.filter((control) => !control.disabled && (state.fields[control.name] ?? "") !== "");
  const fields = Object.fromEntries(given.map(({ name }) => [name, state.fields[name]]));
  if (fields.size) fields.size = String(fields.size).match(/\d+/g).join("x");
  if (fields.seed) fields.seed = String(fields.seed).trim();
  const lora = lorasOf(chosenModel()).map((name) => ({ name, scale: state.scales.get(name) }));
  // Without a task, the server would treat the image's transparent part as a mask.
  const named = { text: undefined, animate: undefined, inpaint: "redraw" };
  return { ...fields, model: chosenModel().id, lora: lora.filter(({ scale }) => scale), task: task() in named ? named[task()] : task() };
}

// Replace the API's field names in a server's message by the form's labels, and show the field that is at fault.
export function withLabels(text, param) {
  const labels = new Map(controls.map((control) => [control.name, labelOf(control)]));
  const named = controls.find((control) => control.name === param);
  if (named) reveal(named);
  return text.replace(/^\w+(?=: | is )|\b[a-z]+(_[a-z]+)+\b/g, (name) => labels.get(name) ?? name);
}
