"""Fetches an encoder's files from Hugging Face. A cached copy is used without touching the network."""

import errno
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
from huggingface_hub import errors

from wsipipe.errors import UsageError, WsipipeError

log = logging.getLogger(__name__)

_SHARD_INDEX = "model.safetensors.index.json"
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin", _SHARD_INDEX)


class Repository(NamedTuple):
    """Where an encoder is published. The first of `revisions` that exists is used; None is the latest."""

    encoder_name: str
    repo: str
    revisions: tuple[str | None, ...] = (None,)

    def weights(self) -> list[Path]:
        """The file of weights, or all of their shards."""
        path = self.file(*_WEIGHT_FILES)
        if path.name != _SHARD_INDEX:
            return [path]
        shards = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
        return [self.at_revision_of(path).file(shard) for shard in shards]

    def at_revision_of(self, path: Path) -> "Repository":
        """So that files which belong together come from one commit."""
        return self._replace(revisions=(revision_of(path),))

    def file(self, *names: str) -> Path:
        """The first of these files that the repository has."""
        choices = [(revision, name) for revision in self.revisions for name in names]
        for revision, name in choices:
            cached = huggingface_hub.try_to_load_from_cache(self.repo, name, revision=revision)
            if isinstance(cached, str):
                return Path(cached)
        for revision, name in choices:
            try:
                path = Path(huggingface_hub.hf_hub_download(self.repo, name, revision=revision))
            except Exception as error:  # each transport has errors of its own
                if _is_absent(error):
                    continue
                raise self._explained(error) from error
            if revision != self.revisions[0]:
                log.warning("%s lacks revision %s, so its latest is used.", self.repo, self.revisions[0])
            return path
        raise self._lacks(names)

    def _lacks(self, names: Sequence[str]) -> WsipipeError:
        at = f" at revision {self.revisions[-1]}" if self.revisions[-1] else ""
        return WsipipeError(
            f"{self.repo} holds no {' or '.join(names)}{at}. Check --encoder, or give a file with --weights."
        )

    def _explained(self, error: Exception) -> WsipipeError:
        cache, page = huggingface_hub.constants.HF_HUB_CACHE, f"https://huggingface.co/{self.repo}"
        cause = _cause(error)
        status, detail = _status(cause), str(cause).partition("\n")[0]
        if isinstance(cause, errors.HFValidationError):
            return UsageError(f"{self.encoder_name!r} names no repository. Write it as hf:OWNER/NAME.")
        if isinstance(cause, errors.GatedRepoError):
            return WsipipeError(
                f"{self.encoder_name} is gated. Ask for access at {page}, then set HF_TOKEN to a read token of that "
                "account, or give a downloaded file with --weights."
            )
        if status == 403 and huggingface_hub.get_token():
            return WsipipeError(
                f"Your Hugging Face token may not read {self.repo} (403). A fine-grained token needs the permission "
                "to read public gated repositories: add it at https://huggingface.co/settings/tokens, or set HF_TOKEN "
                "to a read token."
            )
        if isinstance(cause, errors.RepositoryNotFoundError) or status in (401, 403):
            return WsipipeError(
                f"{page} does not exist, or you may not read it ({status}). Check --encoder, and HF_TOKEN if it is "
                "private; or give a file with --weights."
            )
        if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
            return WsipipeError(
                f"{self.repo} cannot be stored in {cache} ({cause.strerror}). Set HF_HOME to another folder."
            )
        if isinstance(error, errors.LocalEntryNotFoundError) or status:
            return WsipipeError(
                f"The files of {self.encoder_name} ({self.repo}) are not in {cache} and could not be downloaded "
                f"({detail}). Run `wsipipe encoders --fetch {self.encoder_name}` on a machine with a network and the "
                "same HF_HOME, or give a file with --weights."
            )
        return WsipipeError(f"The download of {self.repo} was cut short ({detail}). Run the command again.")


def _is_absent(error: Exception) -> bool:
    """A mirror may say only 404."""
    return _status(_cause(error)) == 404 and not isinstance(error, errors.RepositoryNotFoundError)


def _cause(error: Exception) -> BaseException:
    """The library reports any failed first request, a refusal included, as a file that is not in the cache."""
    return (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def revision_of(path: Path) -> str:
    """The commit that a fetched file is from, which names its folder in the cache."""
    return path.parent.name
