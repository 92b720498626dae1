// The page's entry point: the buttons' handlers, and the rendering of the result and the history.

import { callApi, generateImages, generateVideo, isVideo, OfflineError, recordOf } from "./api.js";
import { requestFields, withLabels } from "./form.js";
import { forget, remember, remembered } from "./history.js";
import { paintedMask, setInputImage } from "./mask.js";
import { restored } from "./restore.js";
import { byId, chosenModel, isVideoModel, make, message, state, task, update, watch } from "./state.js";

const PREVIEWS = 8;
const RETRY_MILLISECONDS = 1500;
const NOT_STORED = "This browser's storage is full or switched off, so the image is lost when you leave. Download it, or delete others.";
const thumbnails = new WeakMap();
const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1) + (/[.…]$/.test(text) ? "" : ".");

// Return the changes to the state that display a history entry.
function showing(entry, notes = []) {
  if (!entry) return { shown: null, ...message("") };
  if (!entry.record.version) return { shown: entry, ...message("This server writes no settings into its files.", notes) };
  const { seed, width, height, steps, prompt } = entry.record;
  return { shown: entry, ...message(`${prompt} · seed ${seed} · ${width}x${height} · ${steps} steps`, notes) };
}

function thumbnail(entry) {
  const onclick = () => update(showing(entry));
  const src = entry.url;
  const alt = entry.record.prompt;
  const shown = () => (isVideo(entry.blob) ? make("video", { src, ariaLabel: alt, muted: true }) : make("img", { src, alt, loading: "lazy" }));
  if (!thumbnails.has(entry)) thumbnails.set(entry, make("button", { onclick }, shown()));
  return Object.assign(thumbnails.get(entry), { ariaCurrent: String(entry === state.shown) });
}

watch((changed) => {
  const { shown, preview, running } = state;
  byId("login").hidden = !state.needsKey;
  byId("model").textContent = chosenModel()?.id ?? "";
  Object.assign(byId("generate"), { disabled: !chosenModel(), ariaDisabled: running ? "true" : null });
  byId("cancel").disabled = !running;
  byId("progress").value = state.progress;
  byId("recover").hidden = !state.deleted.length;
  for (const id of ["download", "reuse", "change", "forget"]) byId(id).hidden = !shown || Boolean(preview);
  const plays = Boolean(!preview && shown && isVideo(shown.blob));
  byId("change").hidden ||= byId("input").hidden || plays;
  byId("empty").hidden = Boolean(preview ?? shown);
  byId("image").hidden = !byId("empty").hidden || plays;
  byId("video").hidden = !plays;
  if (changed("shown", "preview") && plays) Object.assign(byId("video"), { src: shown.url, ariaLabel: shown.record.prompt });
  else if (changed("shown", "preview") && (preview ?? shown)) Object.assign(byId("image"), { src: preview ?? shown.url, alt: preview ? "A preview" : shown.record.prompt });
  if (shown) Object.assign(byId("download"), { href: shown.url, download: `diffloom-${shown.record.seed}.${plays ? "mp4" : "png"}` });
  if (changed("history", "shown")) {
    const buttons = state.history.map(thumbnail);
    if (changed("history")) byId("history").replaceChildren(...buttons);
  }
  if (changed("message")) {
    Object.assign(byId("status"), { textContent: state.message.text, className: state.message.isError ? "error" : "" });
    byId("notes").replaceChildren(...state.message.notes.map((note) => make("li", {}, note)));
  }
});

// Wrap an event handler so that its errors appear in the status line.
const reporting = (work) => async (event) => {
  try {
    await work(event);
  } catch (error) {
    if (error instanceof OfflineError) {
      if (!state.isOffline) setTimeout(reconnect, RETRY_MILLISECONDS);
      update({ isOffline: true, ...message(error.message, [], true) });
    } else if (error.status === 401) {
      update({ needsKey: true, ...message(sessionStorage.getItem("key") ? "This API key is not valid. Check it, or ask for a new one." : "", [], true) });
      byId("key").focus();
    } else if (error.name === "AbortError") update(message("Cancelled."));
    else update(message(sentence(withLabels(error.message, error.param)), error.id && error.status >= 500 ? [`The request's id is ${error.id}.`] : [], true));
  }
};

async function connect() {
  const { data } = await (await callApi("v1/models")).json();
  const models = data.filter((entry) => !entry.parent);
  const loras = data.filter((entry) => entry.parent);
  update({ models, loras, needsKey: false, isOffline: false, ...((state.isOffline || state.needsKey) && message("")) });
  if (chosenModel().control_pictures) update(message("This model needs a control image, which this page cannot send. Use the API or `diffloom generate`.", [], true));
}

const reconnect = reporting(async () => {
  try {
    await connect();
  } catch (error) {
    if (error instanceof OfflineError) return setTimeout(reconnect, RETRY_MILLISECONDS);
    update({ isOffline: false });
    throw error;
  }
});

const NO_RECORD = { prompt: "A result without settings", seed: "result" }; // From a server with --no-metadata.
const entryOf = async (blob, id) => ({ blob, id, url: URL.createObjectURL(blob), record: await recordOf(blob).catch(() => NO_RECORD) });

function withPreview(blob) {
  if (state.preview) URL.revokeObjectURL(state.preview);
  return { preview: blob ? URL.createObjectURL(blob) : null };
}

async function submit() {
  if (!chosenModel().tasks.includes(task())) {
    throw new Error(state.upload ? "This model only inpaints, so paint a mask." : "This model needs an input image, so choose one.");
  }
  const fields = requestFields();
  const fractions = Array(Number(fields.n ?? 1)).fill(0);
  const finished = new Set();
  const image = task() !== "text" && state.upload.blob;
  const isMasked = task() === "inpaint";
  update({ running: new AbortController(), progress: 0, ...message("Waiting…") });
  try {
    const { signal } = state.running;
    const events = isVideoModel()
      ? generateVideo(fields, image, signal)
      : generateImages({ ...fields, stream: true, partial_images: PREVIEWS }, image, isMasked && (await paintedMask()), signal);
    for await (const { index, fraction, blob, isFinal, notes } of events) {
      fractions[index] = isFinal ? 1 : (fraction ?? fractions[index]);
      update({ progress: fractions.reduce((sum, value) => sum + value) / fractions.length, ...(state.message.text === "Waiting…" && message("Generating…")) });
      if (isFinal) {
        finished.add(index);
        const entry = await entryOf(blob, await remember(blob).catch(() => null));
        const allNotes = [...notes.map((note) => sentence(withLabels(note))), ...(entry.id ? [] : [NOT_STORED])];
        update({ history: [entry, ...state.history], ...withPreview(null), ...showing(entry, allNotes) });
      } else if (blob && index === fractions.findIndex((_, number) => !finished.has(number))) update(withPreview(blob));
    }
    if (finished.size < fractions.length) throw new OfflineError();
  } finally {
    update({ running: null, progress: 0, ...withPreview(null) });
  }
}

// Make a file input's handler. It clears the input, so that the same file can be chosen again.
const withFile = (work) =>
  reporting(async ({ target }) => {
    const [file] = target.files;
    const copy = file && new Blob([await file.arrayBuffer()], { type: file.type });
    target.value = "";
    if (copy) await work(copy);
  });
const restoreFrom = async (file) => update(restored(await recordOf(file)));

byId("settings").onsubmit = reporting(async (event) => {
  event.preventDefault();
  if (!state.running && chosenModel()) await submit();
});
byId("login").onsubmit = reporting(async (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  if (!/^[!-~]+$/.test(key)) throw new Error("An API key has only plain letters, digits and punctuation, and no spaces.");
  sessionStorage.setItem("key", key);
  await connect();
});
byId("cancel").onclick = () => state.running?.abort();
byId("file").onchange = withFile(setInputImage);
byId("restore").onchange = withFile(restoreFrom);
byId("reuse").onclick = reporting(() => restoreFrom(state.shown.blob));
byId("change").onclick = reporting(() => setInputImage(state.shown.blob).then(() => byId("mask").focus()));
byId("forget").onclick = reporting(async (event) => {
  if (event.detail > 1) return; // The second click of a double click.
  const entry = state.shown;
  const position = state.history.indexOf(entry);
  const history = state.history.toSpliced(position, 1);
  update({ history, deleted: [...state.deleted, { entry, older: history[position] }], ...showing(history[position] ?? history.at(-1)) });
  if (entry.id) await forget(entry.id);
});
byId("recover").onclick = reporting(async (event) => {
  if (event.detail > 1) return; // A double click on Delete may land here.
  const { entry, older } = state.deleted.at(-1);
  const position = state.history.includes(older) ? state.history.indexOf(older) : state.history.length;
  update({ history: state.history.toSpliced(position, 0, entry), deleted: state.deleted.slice(0, -1), ...showing(entry) });
  await remember(entry.blob, entry.id).catch(() => update(showing(entry, [NOT_STORED])));
});
document.onkeydown = (event) => {
  if (event.key === "Escape") state.running?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("settings").requestSubmit();
};
document.ondragover = (event) => event.preventDefault();
document.ondrop = reporting(async (event) => {
  const [file] = event.dataTransfer.files;
  if (!file) return;
  event.preventDefault();
  await (byId("input").contains(event.target) ? setInputImage(file) : restoreFrom(file));
});
window.onfocus = reporting(connect); // New LoRAs may have been added meanwhile.

// Keep what was typed before this script ran, and what the browser has restored after a reload.
update({ fields: Object.fromEntries(new FormData(byId("settings"))) });
await reporting(connect)();
const stored = await Promise.all((await remembered().catch(() => [])).map(({ blob, id }) => entryOf(blob, id).catch(() => null)));
update({ history: [...state.history, ...stored.filter(Boolean).reverse()] });
