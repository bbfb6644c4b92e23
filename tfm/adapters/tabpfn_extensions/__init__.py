"""tabpfn-extensions has no networks. Its estimators construct tabpfn's, which are patched as they are created."""

from tfm.adapters.library import LibraryAdapter

ADAPTER = LibraryAdapter("tabpfn_extensions", "tabpfn-extensions")
