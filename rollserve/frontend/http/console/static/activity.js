// Records every model's activity, and plots the chosen model's.

import { byId } from "./dom.js";
import { GAP_S, Plot, WINDOW_S } from "./plot.js";

export class Activity {
  #samples = new Map(); // by the model's label, oldest first
  #plots = {
    requests: new Plot("Requests/s"),
    errors: new Plot("Errors", "%"),
    latency: new Plot("Latency, ms"),
    rate: new Plot("Tokens/s"),
    running: new Plot("Running"),
    waiting: new Plot("Queued"),
    kv: new Plot("KV cache", "%"),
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
      plot.node.hidden = ["rate", "kv"].includes(name) && !model?.generates;
      plot.draw(samples.filter((sample) => sample[name] !== null).map((sample) => [sample.time, sample[name]]));
    }
  }
}

/** Counts compare only within one server. Different worker pids reveal a restart or a load balancer. */
function sampleOf(model, time, earlier) {
  const origin = model.workers.map((worker) => worker.pid).join();
  const counts = { tokens: model.generated_tokens, ended: model.requests, failed: model.errors, seconds: model.request_seconds };
  const last = earlier.findLast(
    (sample) => sample.origin === origin && sample.counts.ended <= counts.ended && time - sample.time <= GAP_S,
  );
  const grown = (name) => counts[name] - last.counts[name];
  const perRequest = (name) => grown(name) / grown("ended"); // NaN if none has ended
  return {
    time,
    origin,
    counts,
    requests: last ? grown("ended") / (time - last.time) : null,
    errors: last ? 100 * perRequest("failed") : null,
    latency: last ? 1000 * perRequest("seconds") : null,
    rate: last && model.generates ? grown("tokens") / (time - last.time) : null,
    running: model.batch_size,
    waiting: model.queue_depth,
    kv: model.generates ? 100 * model.kv_cache_usage : null,
  };
}
