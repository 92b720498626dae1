// All that the page knows. Only `update` changes it, and every view is drawn from it.

export const state = {
  models: [],
  adapters: [],
  needsKey: false,
  isOffline: false,
  fields: {}, // The form's values, by the API's names.
  scales: new Map(),
  upload: null, // Its blob and its bitmap.
  strokes: [],
  erases: false,
  history: [], // The newest comes first.
  shown: null,
  deleted: [],
  running: null,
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
export const chosenModel = () => state.models.find((each) => each.id === state.fields.model) ?? state.models[0];
export const drawsVideo = () => chosenModel()?.draws === "video";
export const adaptersOf = (model) => state.adapters.filter((each) => each.parent === model?.id).map((each) => each.name);

// What Draw would do.
export function task() {
  const tasks = chosenModel()?.tasks ?? [];
  if (!state.upload || tasks.every((each) => each === "text")) return "text";
  if (drawsVideo()) return "animate";
  if (state.strokes.at(-1)?.leavesPaint && tasks.includes("inpaint")) return "inpaint";
  return tasks.includes("edit") && (state.fields.task === "edit" || !tasks.includes("redraw")) ? "edit" : "redraw";
}

export const byId = (id) => document.getElementById(id);
export function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}
