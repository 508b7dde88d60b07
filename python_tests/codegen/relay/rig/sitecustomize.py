"""On the path of the Relay tests, so that AutoTVM's subprocesses get the CUDA add-on too."""

import os

import cuda_addon

os.environ["TOPHUB_LOCATION"] = "NONE"  # or relay.build downloads tuning logs
cuda_addon.load()
