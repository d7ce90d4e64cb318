// Keeps the panel of live figures current.

import { call } from "./api.js";

const INTERVAL_MS = 1000;

export async function watchStatus(readKey) {
  for (;;) {
    if (!document.hidden) await refresh(readKey());
    await new Promise((resolve) => setTimeout(resolve, INTERVAL_MS));
  }
}

async function refresh(key) {
  let texts;
  try {
    const status = await (await call("status", key)).json();
    texts = {
      model: status.model,
      backend: `${status.backend} on ${status.device}`,
      tier: status.tier,
      format: status.format,
      speed: `${status.tokens_per_second.toFixed(1)} tokens/s`,
      queue: `${status.running} running, ${status.waiting} waiting`,
      cache: `${(100 * status.cache_used).toFixed(1)}% in use`,
    };
  } catch (error) {
    texts = { model: error.message };
  }
  for (const field of document.querySelectorAll("#model, dd")) {
    const text = texts[field.id] ?? "–";
    if (field.textContent !== text) field.textContent = text; // or a selection would be lost
  }
}
