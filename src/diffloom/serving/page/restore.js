// Restoring the form from the settings that are embedded in an image.

import { lorasOf, chosenModel, message, state } from "./state.js";

const lastPart = (path) => String(path).replace(/[\\/]+$/, "").split(/[\\/]/).pop().replace(/\.safetensors$/, "");

// Return the sliders' scales, the image's LoRAs that the server lacks, and the server's merged LoRAs that the image lacks.
function scalesOf(record, model) {
  const known = lorasOf(model);
  const nameOf = (path) => [path, lastPart(path), lastPart(path).replace(/-(\d+)$/, "@$1")].find((name) => known.includes(name)) ?? lastPart(path);
  // LoRAs that the prompt names, or that the server has merged in, would otherwise count twice.
  const isInPrompt = (name) => [":", ">"].some((end) => record.prompt.includes(`<lora:${name}${end}`));
  const scales = new Map();
  const missing = new Set();
  for (const [list, sign] of [[record.adapters ?? [], 1], [model.folded, -1]]) {
    for (const [name, scale] of list.map((lora) => [nameOf(lora.path), lora.scale])) {
      if (!isInPrompt(name)) scales.set(name, (scales.get(name) ?? 0) + sign * scale);
      else if (!known.includes(name)) missing.add(name);
    }
  }
  const unknown = [...scales.keys()].filter((name) => scales.get(name) && !known.includes(name));
  return [scales, [...missing, ...unknown.filter((name) => scales.get(name) > 0)], unknown.filter((name) => scales.get(name) < 0)];
}

// Return the changes to the state that generate the recorded image again, with a note for each difference.
export function restored(record) {
  if (typeof record?.prompt !== "string") throw new Error("The settings in this file are damaged.");
  if (!chosenModel()) throw new Error("Connect to the server first.");
  const named = state.models.filter(({ id }) => id === record.served_as);
  const same = [...named, chosenModel(), ...state.models].find(({ source }) => lastPart(source) === lastPart(record.model));
  const model = same ?? chosenModel();
  const fields = {
    model: model.id,
    prompt: record.prompt,
    negative_prompt: record.negative,
    seed: record.seed,
    size: "asked_size" in record ? record.asked_size : record.width && `${record.width}x${record.height}`,
    num_inference_steps: record.steps,
    guidance_scale: record.guidance,
    // Leave these blank if they are off, since another task's pipeline may not accept them.
    true_cfg_scale: record.true_cfg > 1 || model.defaults.true_cfg_scale > 1 ? record.true_cfg : "",
    guidance_rescale: record.guidance_rescale || "",
    // Leave the default blank, so that it follows a later change of the guidance.
    guidance_scale_2: record.guidance === model.defaults.guidance_scale && record.guidance_2 === model.defaults.guidance_scale_2 ? "" : record.guidance_2,
    num_frames: record.frames,
    fps: record.fps,
    strength: record.strength,
    shift: record.shift,
    prompt_syntax: record.prompt_syntax,
    scheduler: model.schedulers.includes(record.scheduler) ? record.scheduler : "",
    hires_scale: record.hires?.scale,
    hires_strength: record.hires?.strength,
    hires_steps: record.hires?.steps === record.steps ? "" : record.hires?.steps,
    only_masked: "padding" in record || "",
    padding: record.padding,
    task: record.task === "edit" ? "edit" : "",
  };
  const [scales, missing, extra] = scalesOf(record, model);
  const notes = [
    !same && `It was generated with the model ${lastPart(record.model)}, which this server does not have, so the image will differ.`,
    missing.length && `This model has no LoRA ${missing.join(", ")} on this server, so the image will differ.`,
    extra.length && `This server always uses the LoRA ${extra.join(", ")}, so the image will differ.`,
    record.variation && "It has a variation seed, which this page does not offer, so the image will differ.",
    record.hires?.cropped && "It was cropped after it was generated, and the new image will be whole.",
    record.inputs && "It was made from an input image, which you must upload again.",
  ];
  const inputs = record.inputs ? {} : { upload: null, strokes: [] };
  return { fields, scales, ...inputs, ...message("Settings restored.", notes.filter(Boolean)) };
}
