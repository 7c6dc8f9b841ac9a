import os

os.environ["HF_HUB_OFFLINE"] = "1"  # no test may download
