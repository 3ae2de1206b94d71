"""Uploading an export to the Hugging Face Hub."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from tunery.core.errors import SettingError, StorageError


def resolve_repository(name: str) -> str:
    """OWNER/NAME. A bad name or a missing login is found here, before the work."""
    try:
        validate_repo_id(name)
    except HFValidationError as error:
        raise SettingError(f"push: '{name}' is not the name of a repository. Write OWNER/NAME.") from error
    with _explained("push: cannot sign in to the Hub", "Run `hf auth login`, or leave out --push."):
        user = HfApi().whoami()["name"]
    return name if "/" in name else f"{user}/{name}"


def upload(repository: str, files: Mapping[str, Path | bytes], export: Path, message: str) -> str:
    """One commit, and the repository's address. A new repository is private; another stays as it is."""
    advice = f"The export is in {export}; send it with `hf upload --private {repository} {export}`."
    with _explained(f"push: cannot upload to {repository}", advice):
        api = HfApi()
        address = api.create_repo(repository, private=True, exist_ok=True)
        operations = [CommitOperationAdd(name, content) for name, content in files.items()]
        api.create_commit(repository, operations, commit_message=message)
    return str(address)


@contextmanager
def _explained(failure: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the HTTP client and the transfer library each have their own kinds
        cause = getattr(error, "server_message", None) or str(error).strip().partition("\n")[0]
        raise StorageError(f"{failure}: {(cause or type(error).__name__).rstrip('.')}. {advice}") from error
