"""Limits on requests and archives. Each is above real use, and is checked before the costly work.

Limits on HTTP itself (body, headers, queue, timeouts) are settings, and the model limits a prompt's length.
"""

# Bodies
MAX_JSON_DEPTH = 128
MAX_JSON_CONTAINERS = 1 << 22  # arrays and objects: each takes 3 bytes to write and over 60 to hold
MAX_LINES = 1 << 21  # of JSON Lines or CSV, blank ones too: twice a spreadsheet's rows
MAX_CSV_CELLS = 1 << 23
MAX_INPUTS = 1 << 17  # records in a batch, or items in a pipeline's `inputs`
MAX_FORM_FIELDS = 1 << 17
MAX_RESPONSE_BYTES = 1 << 30  # that a handler returns in one piece
MAX_EMBEDDING_INPUTS = 2048  # OpenAI's limit
MAX_RANKED_TEXTS = 10_000  # Cohere's limit

# Generation
MAX_CANDIDATES = 128  # n, best_of, num_return_sequences, num_beams
MAX_SEQUENCES = 8192  # prompts times candidates
MAX_FAN_OUT_BYTES = 1 << 27  # of all sequences, each with its own copy of the prompt and parameters
MAX_PROMPT_BYTES = 1 << 23  # of one sequence's prompt and parameters
MAX_PROMPT_IDS = 1 << 21  # in all the prompts that are given as token ids
MAX_CHAT_VALUES = 1 << 18  # JSON values in all the messages, with the arguments of past calls
MAX_REPLY_TOKENS = 1 << 22  # of all sequences
MAX_REPLY_LOGPROBS = 700_000  # of all sequences: one for each token, and one for each of its alternatives
# A prompt's text may have this many characters for each token of the window, or SHORT_TEXT_LENGTH if that is more.
MAX_CHARACTERS_PER_TOKEN = 16
SHORT_TEXT_LENGTH = 1 << 20
MAX_LISTED_TOKENS = 1 << 18  # for /tokenize, unless the window is larger
MAX_FIELDS = 1024  # in a request's object, or in its parameters
MAX_NAME_LENGTH = 4096  # of a model, an adapter or a cache_salt in a request
MAX_MESSAGES = 16384
MAX_TOOLS = 128
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_TOKEN_IDS = 1024  # in stop_token_ids or logit_bias
MAX_TOP_LOGPROBS = 20
MAX_NGRAM_SIZE = 1024
MAX_GRAMMAR_LENGTH = 1 << 17  # a schema, an expression, a list of choices, or all the tools
# llguidance takes quadratic time in these three.
MAX_PATTERN_LENGTH = 8192  # one expression, or all the different ones in a schema
MAX_PATTERN_OPTIONALS = 1024  # ? and * in those expressions
MAX_SCHEMA_PROPERTIES = 2048  # of one object
MAX_MULTIPLE_OF = 1 << 20  # llguidance takes time and memory in proportion to it.

# Pipelines
MAX_INPUT_LENGTH = 1 << 21  # characters in one input
MAX_LABEL_LENGTH = 4096
SHORT_SEQUENCE_TOKENS = 4096  # Any model may be given this many, and more if its config or tokenizer says so.
MAX_CANDIDATE_TOKENS = 1 << 16  # one input's beams or sequences, times their length; or the model's window, if larger
MAX_WINDOWED_TOKENS = 1 << 22  # in the overlapping windows of one text
MAX_PREDICTION_CHARACTERS = 1 << 24  # of the fill-mask predictions for one text
MAX_REPLY_NUMBERS = 1 << 25  # in embeddings, hidden states or scores
MAX_WHOLE_SAMPLES = 1 << 23  # of a sound that a model reads in one pass

# Images, sound and arrays
MAX_IMAGE_PIXELS = 120_000_000
MAX_IMAGE_ASPECT = 500  # Models scale the shorter side up to a fixed size.
MAX_AUDIO_SECONDS = 3 * 3600
MAX_AUDIO_SAMPLES = 1 << 30  # over all channels: three hours of stereo at 48 kHz
MAX_FETCHED_MEDIA_BYTES = 1 << 26  # from all the URLs of one chat
MAX_MEDIA_FETCH_S = 10  # likewise
MAX_ARRAYS = 4096  # in one .npz or NDList
MAX_LISTED_ELEMENTS = 1 << 24  # of an array that a pipeline takes as Python lists
MAX_DECODED_BYTES = 1 << 30  # all of a request's images, sounds or arrays

# Models
MAX_ARCHIVE_MEMBERS = 200_000
MAX_ARCHIVE_EXPANSION = 100  # unpacked size over packed size; weights are below 2
SMALL_ARCHIVE_BYTES = 1 << 30  # any archive may unpack to this much
MAX_ARCHIVE_HEADER_BYTES = 1 << 20  # one member's long name or attributes, which tarfile reads whole
MAX_SCRIPT_BYTES = 1 << 24  # an entrypoint that is given as a URL
MAX_GGUF_HEADER_BYTES = 1 << 25  # A vocabulary of 262,144 tokens and its merges take half of this.
MAX_GGUF_ENTRIES = 1 << 14  # keys, or tensors
MAX_GGUF_ITEMS = 1 << 21  # in one array
