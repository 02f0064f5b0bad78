"""A DJL handler with dynamic batching. Run `rollserve serve examples/djl_handler`, and send {"text": "..."}."""

from collections import Counter

from djl_python import Input, Output

top = None


def handle(inputs: Input) -> Output | None:
    global top
    if inputs.is_empty():  # the warm-up call, which alone carries the options
        top = int(inputs.get_properties()["top"])
        return None

    output = Output().add_property("Content-Type", "application/json")
    for index, request in enumerate(inputs.get_batches()):
        words = Counter(request.get_as_json()["text"].lower().split())
        output.add_as_json(dict(words.most_common(top)), batch_index=index)
    return output
