// The input picture, and the mask that is painted over it.

const LONGEST_SIDE = 1024;
const MOVES = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const [editor, source, mask, cursor, brush] = ["editor", "source", "mask", "cursor", "brush"].map((id) => document.getElementById(id));
const pen = mask.getContext("2d");
let place = [0.5, 0.5];
let isPainted = false;
export let picture = null;

export async function setPicture(blob) {
  if (blob) {
    const bitmap = await createImageBitmap(blob).catch(() => Promise.reject(new Error("This browser cannot read that picture.")));
    const scale = LONGEST_SIDE / Math.max(bitmap.width, bitmap.height);
    for (const canvas of [source, mask]) {
      [canvas.width, canvas.height] = [bitmap.width, bitmap.height].map((side) => Math.round(side * scale));
    }
    source.getContext("2d").drawImage(bitmap, 0, 0, source.width, source.height);
  }
  [picture, editor.hidden] = [blob, !blob];
  clearMask();
}

export function clearMask() {
  pen.clearRect(0, 0, mask.width, mask.height);
  isPainted = false;
}

// As OpenAI's API has it: transparent where the picture is to change.
export function paintedMask() {
  if (!isPainted) return null;
  const canvas = new OffscreenCanvas(mask.width, mask.height);
  const context = canvas.getContext("2d");
  context.fillRect(0, 0, mask.width, mask.height);
  context.globalCompositeOperation = "destination-out";
  context.drawImage(mask, 0, 0);
  return canvas.convertToBlob();
}

function moveTo(next, paints) {
  if (paints) {
    Object.assign(pen, { lineWidth: (mask.width * brush.value) / 100, lineCap: "round", strokeStyle: "#fff" });
    pen.beginPath();
    for (const [x, y] of [place, next]) pen.lineTo(x * mask.width, y * mask.height);
    pen.lineTo(next[0] * mask.width + 0.1, next[1] * mask.height); // A line of no length leaves no dot.
    pen.stroke();
    isPainted = true;
  }
  place = next;
  Object.assign(cursor.style, { left: `${100 * place[0]}%`, top: `${100 * place[1]}%`, width: `${brush.value}%` });
}

const placeOf = (event) => [event.offsetX / mask.clientWidth, event.offsetY / mask.clientHeight];
mask.onpointerdown = (event) => {
  mask.setPointerCapture(event.pointerId);
  moveTo((place = placeOf(event)), true);
};
mask.onpointermove = (event) => mask.hasPointerCapture(event.pointerId) && moveTo(placeOf(event), true);
mask.onfocus = () => moveTo(place, false);
mask.onkeydown = (event) => {
  const move = event.key === " " ? [0, 0] : MOVES[event.key];
  if (!move) return;
  event.preventDefault();
  moveTo(place.map((each, axis) => Math.min(1, Math.max(0, each + 0.04 * move[axis]))), event.key === " " || event.shiftKey);
};
