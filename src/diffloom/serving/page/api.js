// The server's routes, and the record in a PNG.

export async function ask(route, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(route, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw Object.assign(new Error(body.detail ?? response.statusText), { status: response.status });
}

// Seeds have 63 bits, which a JavaScript number would round.
const parse = (text) => JSON.parse(text, (name, value, context) => (name === "seed" ? (context?.source ?? value) : value));

export async function* draw(fields, image, mask, signal) {
  let route = "v1/images/generations";
  let body = JSON.stringify(fields);
  let headers = { "Content-Type": "application/json" };
  if (image) {
    [route, body, headers] = ["v1/images/edits", new FormData(), {}];
    for (const [name, value] of Object.entries(fields)) body.append(name, name === "lora" ? JSON.stringify(value) : value);
    body.append("image", image);
    if (mask) body.append("mask", mask);
  }
  const response = await ask(route, { method: "POST", body, headers, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line.startsWith(": progress ")) {
        const [index, share] = line.split(" ").slice(2).map(Number);
        yield { index, share };
      } else if (line.startsWith("data: ")) {
        const event = parse(line.slice(6));
        if (event.error) throw new Error(event.error.message);
        const blob = new Blob([Uint8Array.from(atob(event.b64_json), (each) => each.charCodeAt(0))], { type: "image/png" });
        yield { index: event.index, blob, isFinal: event.type.endsWith("completed") };
      }
    }
  }
}

export async function recordOf(blob) {
  const bytes = await blob.arrayBuffer();
  const view = new DataView(bytes);
  const text = (start, length, encoding) => new TextDecoder(encoding).decode(new Uint8Array(bytes, start, length));
  for (let at = 8; at + 12 <= bytes.byteLength; at += 12 + view.getUint32(at)) {
    const [length, kind] = [view.getUint32(at), text(at + 4, 4)];
    if (length < 13 || at + 12 + length > bytes.byteLength || text(at + 8, 9) !== "diffloom\0") continue;
    if (kind === "tEXt") return parse(text(at + 17, length - 9, "latin1"));
    if (kind === "iTXt") return parse(text(at + 21, length - 13, "utf-8"));
  }
  throw new Error("This file has no settings from diffloom.");
}
