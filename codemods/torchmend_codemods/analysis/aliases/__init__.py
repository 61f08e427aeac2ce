"""Where a tensor goes, who shares its storage, and what an assignment is for."""
