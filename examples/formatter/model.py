"""Formatters around the built-in handler. Serve them with `rollserve serve examples/formatter`, and send
{"question": "..."}; the answer streams back as plain text."""

from djl_python import Input
from djl_python.input_parser import input_formatter
from djl_python.output_formatter import TextGenerationOutput, output_formatter
from djl_python.request_io import TextInput


@input_formatter
def read(input_item: Input, **kwargs) -> TextInput:
    messages = [{"role": "user", "content": input_item.get_as_json()["question"]}]
    prompt = kwargs["tokenizer"].apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return TextInput(input_text=prompt, parameters={"max_new_tokens": 16})


@output_formatter
def write(request_output: TextGenerationOutput) -> str:
    token, _, is_last = request_output.sequences[request_output.best_sequence_index].get_next_token()
    return token.text + ("\n" if is_last else "")
