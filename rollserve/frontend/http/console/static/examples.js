// A request body for each task.

const TEXT = { inputs: "The capital of France is" };
const SENTENCE = { inputs: "Ada Lovelace loved living in London." };
const BODIES = {
  "text-embedding": { inputs: ["The first text", "The second text"] },
  "text-ranking": { query: "Where is Paris?", texts: ["Paris is in France.", "Cats sleep a lot."] },
  "text-classification": SENTENCE,
  "token-classification": SENTENCE,
  "question-answering": { inputs: { question: "Where is Paris?", context: "Paris is in France." } },
  "zero-shot-classification": { ...SENTENCE, parameters: { candidate_labels: ["history", "sport"] } },
};
const TAKES_A_FILE = /image|audio|speech|object|visual/;

/** It is empty if the task takes a file, or a mask that only the model's tokenizer knows. */
export function exampleFor(task) {
  if (TAKES_A_FILE.test(task) || task === "fill-mask") return "";
  return JSON.stringify(BODIES[task] ?? TEXT);
}

export function hintFor(task) {
  return task === "fill-mask" ? '{"inputs": "Paris is in [MASK]."}, with the model\'s own mask' : "Type a body, or choose a file";
}
