"""Migrate legacy PyTorch source code. See `migrate`."""

from torchmend_codemods.api import Migration, migrate
from torchmend_codemods.errors import SourceError, TorchmendError
from torchmend_codemods.findings import Finding, Safety

__all__ = ["Finding", "Migration", "Safety", "SourceError", "TorchmendError", "migrate"]
