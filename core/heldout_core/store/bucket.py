"""A file store under a prefix of an S3 bucket."""

import errno
from collections.abc import Buffer, Callable, Sequence
from itertools import batched

import s3fs

MAX_KEYS_PER_DELETE = 1000
TRANSIENT_STATUSES = (429, 500, 502, 503, 504)
# S3 rejects this region as a location constraint, and uses it when there is none.
DEFAULT_REGION = "us-east-1"


class BucketStorage:
    def __init__(self, location: str) -> None:
        """`location` is BUCKET or BUCKET/PREFIX."""
        self._root = location.rstrip("/")
        self._bucket = self._root.partition("/")[0]
        s3fs.set_custom_error_handler(_is_transient)
        self._filesystem = s3fs.S3FileSystem(
            # Other machines write to the bucket too.
            use_listings_cache=False,
            skip_instance_cache=True,
            # s3fs retries on top of botocore, and together they take minutes to report an outage.
            config_kwargs={"retries": {"total_max_attempts": 1}},
        )

    def create(self) -> None:
        if not self._filesystem.exists(self._bucket):
            region = self._filesystem.s3.meta.region_name
            region = None if region in (DEFAULT_REGION, "aws-global") else region
            self._filesystem.mkdir(self._root, region_name=region)

    def read(self, path: str) -> bytes:
        return bytes(self._filesystem.cat_file(f"{self._root}/{path}"))

    def map(self, path: str) -> Buffer:
        return bytearray(self.read(path))

    def write(self, path: str, parts: Sequence[Buffer], before_commit: Callable[[], None]) -> None:
        before_commit()
        self._filesystem.pipe_file(f"{self._root}/{path}", b"".join(parts))

    def delete_files(self, paths: Sequence[str], prefix: str) -> None:
        # S3 returns 200 and lists the keys that it failed to delete. s3fs's `rm` ignores that list.
        for batch in batched(paths, MAX_KEYS_PER_DELETE, strict=False):
            objects = [{"Key": f"{self._root}/{path}".partition("/")[2]} for path in batch]
            response = self._filesystem.call_s3(
                "delete_objects", Bucket=self._bucket, Delete={"Objects": objects, "Quiet": True}
            )
            for error in response.get("Errors", ()):
                code = errno.EACCES if error["Code"] == "AccessDenied" else errno.EIO
                raise OSError(code, f"{error['Code']} in DeleteObjects", error["Key"])

    def list_names(self, directory: str) -> list[str]:
        paths = self._filesystem.ls(f"{self._root}/{directory}", detail=False)
        return [path.rstrip("/").rpartition("/")[2] for path in paths]

    def list_files(self, prefix: str) -> dict[str, float]:
        return {
            path.removeprefix(f"{self._root}/"): entry["LastModified"].timestamp()
            for path, entry in self._filesystem.find(f"{self._root}/{prefix}", detail=True).items()
            if entry["type"] == "file"
        }

    def count_bytes(self, directory: str) -> int:
        entries = self._filesystem.find(f"{self._root}/{directory}", detail=True)
        return sum(entry["size"] for entry in entries.values())

    def make_private(self, paths: Sequence[str]) -> None:
        """No-op: objects are private unless the bucket's policy grants access."""

    def is_private(self, path: str) -> bool:
        return True

    def get_free_bytes(self) -> None:
        return None


def _is_transient(error: Exception) -> bool:
    response = getattr(error, "response", None) or {}
    status: int = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    return status in TRANSIENT_STATUSES
