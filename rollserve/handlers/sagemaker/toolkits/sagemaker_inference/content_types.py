"""The names of content types."""

ANY = "*/*"
CSV = "text/csv"
JSON = "application/json"
NPY = "application/x-npy"
NPZ = "application/x-npz"
OCTET_STREAM = "application/octet-stream"
UTF8_TYPES = [JSON, CSV]
