"""The torchmend command line."""
