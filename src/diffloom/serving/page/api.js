// Calling the server's API, and reading the generation settings that are embedded in an image or an MP4.

export class OfflineError extends Error {
  message = "The server cannot be reached. This page keeps trying, and loses nothing meanwhile.";
}

// Replace the browser's unhelpful message for a broken connection.
const unlessAborted = (error) => Promise.reject(error.name === "AbortError" ? error : new OfflineError());
const apiError = (error, status) => Object.assign(new Error(error.message), { status, param: error.param, id: error.request_id });

export async function callApi(route, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(route, { ...options, headers }).catch(unlessAborted);
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  if (!error && [502, 503, 504].includes(response.status)) throw new OfflineError(); // A proxy has answered, so the server is down.
  throw apiError(error ?? { message: `The server's proxy has answered with status ${response.status}.` }, response.status);
}

// Parse JSON, keeping seeds as text. They have 63 bits, which a JavaScript number would round.
const parse = (text) => JSON.parse(text, (name, value, context) => (name === "seed" ? (context?.source ?? value) : value));

// Generate images, and yield their progress, previews and results.
export async function* generateImages(fields, image, mask, signal) {
  let route = "v1/images/generations";
  let body = JSON.stringify(fields);
  let headers = { "Content-Type": "application/json" };
  if (image) {
    route = "v1/images/edits";
    body = new FormData();
    headers = {};
    for (const [name, value] of Object.entries(fields)) body.append(name, name === "lora" ? JSON.stringify(value) : value);
    body.append("image", image);
    if (mask) body.append("mask", mask);
  }
  const response = await callApi(route, { method: "POST", body, headers, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk; !(chunk = await reader.read().catch(unlessAborted)).done; ) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line.startsWith(": progress ")) {
        const [index, fraction] = line.split(" ").slice(2).map(Number);
        yield { index, fraction };
      } else if (line.startsWith("data: ")) {
        const event = parse(line.slice(6));
        if (event.error) throw apiError(event.error, event.error.type === "server_error" ? 500 : 400);
        const blob = new Blob([Uint8Array.from(atob(event.b64_json), (character) => character.charCodeAt(0))], { type: "image/png" });
        yield { index: event.index, blob, isFinal: event.type.endsWith("completed"), notes: event.notes };
      }
    }
  }
}

const POLLING_MILLISECONDS = 400;

// Start a video job, poll it until it ends, and then delete it from the server.
export async function* generateVideo(fields, image, signal) {
  const body = new FormData();
  for (const [name, value] of Object.entries(fields)) if (value !== undefined) body.append(name, name === "lora" ? JSON.stringify(value) : value);
  if (image) body.append("input_reference", image);
  let job = await (await callApi("v1/videos", { method: "POST", body })).json();
  const route = `v1/videos/${job.id}`;
  try {
    while (job.status !== "completed") {
      if (job.error) throw apiError(job.error, Number(job.error.code));
      if (job.status === "in_progress") yield { index: 0, fraction: job.progress / 100 };
      await new Promise((resolve) => setTimeout(resolve, POLLING_MILLISECONDS));
      job = await (await callApi(route, { signal })).json();
    }
    yield { index: 0, blob: await (await callApi(`${route}/content`, { signal })).blob(), isFinal: true, notes: job.notes };
  } finally {
    callApi(route, { method: "DELETE" }).catch(() => {}); // If this fails, the job expires later.
  }
}

export const isVideo = (blob) => blob.type === "video/mp4";

// Return the generation settings that are embedded in a PNG, JPEG, WebP or MP4.
export async function recordOf(blob) {
  const bytes = await blob.arrayBuffer();
  const view = new DataView(bytes);
  const text = (start, length, encoding) => new TextDecoder(encoding).decode(new Uint8Array(bytes, start, length));
  // In an MP4, the record is the content of a box, whose length stands 16 bytes before it.
  const start = isVideo(blob) ? text(0, bytes.byteLength, "latin1").indexOf('{"version": ') : -1;
  if (start >= 16) return parse(text(start, view.getUint32(start - 16) - 16, "utf-8"));
  // In a JPEG or a WebP, it is an EXIF text, which ends in a zero.
  const inExif = /^(\xff\xd8|RIFF)/.test(text(0, Math.min(4, bytes.byteLength), "latin1")) && text(0, bytes.byteLength, "latin1").match(/\{"version": [^\0]*/);
  if (inExif) return parse(inExif[0]);
  for (let at = 8; at + 12 <= bytes.byteLength; at += 12 + view.getUint32(at)) {
    const length = view.getUint32(at);
    const kind = text(at + 4, 4);
    if (length < 13 || at + 12 + length > bytes.byteLength || text(at + 8, 9) !== "diffloom\0") continue;
    if (kind === "tEXt") return parse(text(at + 17, length - 9, "latin1"));
    if (kind === "iTXt") return parse(text(at + 21, length - 13, "utf-8"));
  }
  throw new Error("This file has no settings from diffloom. Choose an image or a video that diffloom generated.");
}
