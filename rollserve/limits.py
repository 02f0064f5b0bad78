"""Limits on requests and archives. Each is above real use, and is checked before the costly work.

Limits on HTTP itself (body, headers, queue, timeouts) are settings, and the model limits a prompt's length.
"""

# Bodies
MAX_JSON_DEPTH = 128
MAX_JSON_CONTAINERS = 1 << 22  # arrays and objects: each takes 3 bytes to write and over 60 to hold
MAX_LINES = 1 << 21  # of JSON Lines or CSV, blank ones too: twice a spreadsheet's rows
MAX_CSV_CELLS = 1 << 23
MAX_INPUTS = 1 << 17  # records in a batch, or items in a pipeline's `inputs`
MAX_EMBEDDING_INPUTS = 2048  # OpenAI's limit

# Generation
MAX_CANDIDATES = 128  # n, best_of, num_return_sequences, num_beams
MAX_SEQUENCES = 8192  # prompts times candidates
MAX_FAN_OUT_BYTES = 1 << 27  # of all sequences, each with its own copy of the prompt and parameters
MAX_MESSAGES = 16384
MAX_TOOLS = 128
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_TOKEN_IDS = 1024  # in stop_token_ids or logit_bias
MAX_TOP_LOGPROBS = 20
MAX_GRAMMAR_LENGTH = 1 << 17  # a schema, an expression, a list of choices, or all the tools
# llguidance takes quadratic time in these two.
MAX_PATTERN_LENGTH = 8192  # one expression, or all the different ones in a schema
MAX_SCHEMA_PROPERTIES = 2048  # of one object

# Images, sound and arrays
MAX_IMAGE_PIXELS = 120_000_000
MAX_AUDIO_SECONDS = 3 * 3600
MAX_AUDIO_SAMPLES = 1 << 30  # over all channels: three hours of stereo at 48 kHz
MAX_ARRAYS = 4096  # in one .npz or NDList
MAX_LISTED_ELEMENTS = 1 << 24  # of an array that a pipeline takes as Python lists
MAX_DECODED_BYTES = 1 << 30  # all of a request's images, sounds or arrays

# Models
MAX_ARCHIVE_MEMBERS = 200_000
MAX_ARCHIVE_EXPANSION = 100  # unpacked size over packed size; weights are below 2
SMALL_ARCHIVE_BYTES = 1 << 30  # any archive may unpack to this much
MAX_ARCHIVE_HEADER_BYTES = 1 << 20  # one member's long name or attributes, which tarfile reads whole
MAX_SCRIPT_BYTES = 1 << 24  # an entrypoint that is given as a URL
