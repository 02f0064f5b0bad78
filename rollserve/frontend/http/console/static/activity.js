// What each model has been doing, as plots of the chosen one.

import { byId } from "./dom.js";
import { Plot, WINDOW_S } from "./plot.js";

export class Activity {
  #samples = new Map(); // by the model's label, oldest first
  #plots = {
    rate: new Plot("Generated tokens/s"),
    running: new Plot("Running"),
    waiting: new Plot("Queued"),
    kv: new Plot("KV cache in use", "%"),
  };

  constructor() {
    byId("plots").append(...Object.values(this.#plots).map((plot) => plot.node));
  }

  record(models) {
    const time = performance.now() / 1000;
    const extended = (model) => {
      const earlier = (this.#samples.get(model.label) ?? []).filter((sample) => time - sample.time < WINDOW_S);
      return [...earlier, sampleOf(model, time, earlier)];
    };
    this.#samples = new Map(models.map((model) => [model.label, extended(model)]));
  }

  draw(model) {
    const samples = this.#samples.get(model?.label) ?? [];
    for (const [name, plot] of Object.entries(this.#plots)) {
      plot.draw(samples.filter((sample) => sample[name] !== null).map((sample) => [sample.time, sample[name]]));
    }
  }
}

/** Counts compare only within one server. After a restart, or behind a load balancer, other workers give it away. */
function sampleOf(model, time, earlier) {
  const origin = model.workers.map((worker) => worker.pid).join();
  const tokens = model.generated_tokens;
  const last = earlier.findLast((sample) => sample.origin === origin && sample.tokens <= tokens);
  return {
    time,
    origin,
    tokens,
    rate: last && model.generates ? (tokens - last.tokens) / (time - last.time) : null,
    running: model.batch_size,
    waiting: model.queue_depth,
    kv: model.generates ? 100 * model.kv_cache_usage : null,
  };
}
