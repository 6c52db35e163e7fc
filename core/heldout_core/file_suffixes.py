"""The file name extensions that the service and the client recognize."""

import re

# HEIC is recognized so that it gets an error, and is not left out as a stray file.
IMAGE_SUFFIX = re.compile(r"(?i)\.(jpe?g|jfif|png|webp|tiff?|bmp|gif|avif|p[bgp]m|hei[cf])$")
# Of copies of one table, the format that preserves the most type information is first.
TABLE_SUFFIXES = ["parquet", "xlsx", "arff", "csv", "tsv", "jsonl", "data", "test", "npz", "gz"]
