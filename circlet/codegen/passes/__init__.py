"""IR-to-IR rewrites. They preserve integer results exactly. `pipeline.py` lists them in order."""
