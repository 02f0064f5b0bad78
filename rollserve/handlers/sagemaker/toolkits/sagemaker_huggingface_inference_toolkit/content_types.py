"""The names of content types."""

ANY = "*/*"
CSV = "text/csv"
JSON = "application/json"
NPY = "application/x-npy"
OCTET_STREAM = "application/octet-stream"
UTF8_TYPES = [JSON, CSV]

VISION_TYPES = [f"image/{name}" for name in ("jpeg", "png", "tiff", "bmp", "gif", "webp", "x-image")]
JPEG, PNG, TIFF, BMP, GIF, WEBP, X_IMAGE = VISION_TYPES

AUDIO_TYPES = [f"audio/{name}" for name in ("x-flac", "mpeg", "wave", "ogg", "x-audio")]
FLAC, MP3, WAV, OGG, X_AUDIO = AUDIO_TYPES
