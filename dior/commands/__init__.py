"""The commands that need torch. `dior.cli` imports one only when it is asked for."""
