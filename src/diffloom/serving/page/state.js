// The page's state. Only `update` changes it, and then renders every view that was registered with `watch`.

export const state = {
  models: [],
  loras: [],
  needsKey: false,
  isOffline: false,
  fields: {}, // The form's values, by the API's names.
  scales: new Map(), // Each LoRA's scale, by its name.
  upload: null, // The input image, as { blob, bitmap }.
  strokes: [],
  erases: false,
  history: [], // The newest comes first.
  shown: null, // The history entry that is displayed.
  deleted: [],
  running: null, // The AbortController of the running request.
  progress: 0,
  preview: null,
  message: { text: "", isError: false, notes: [] },
};
const views = [];

export const watch = (view) => views.push(view);
export function update(changes) {
  const before = { ...state };
  Object.assign(state, changes);
  for (const view of views) view((...names) => names.some((name) => state[name] !== before[name]));
}

export const message = (text, notes = [], isError = false) => ({ message: { text, notes, isError } });
export const chosenModel = () => state.models.find((model) => model.id === state.fields.model) ?? state.models[0];
export const isVideoModel = () => chosenModel()?.draws === "video";
export const lorasOf = (model) => state.loras.filter((lora) => lora.parent === model?.id).map((lora) => lora.name);

// Return the task that the Generate button would run.
export function task() {
  const tasks = chosenModel()?.tasks ?? [];
  if (!state.upload || tasks.every((name) => name === "text")) return "text";
  if (isVideoModel()) return "animate";
  if (state.strokes.at(-1)?.leavesPaint && tasks.includes("inpaint")) return "inpaint";
  return tasks.includes("edit") && (state.fields.task === "edit" || !tasks.includes("redraw")) ? "edit" : "redraw";
}

export const byId = (id) => document.getElementById(id);
export function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}
