"""All that is sent to W&B. The SDK is imported only where a run is already open, or is about to be."""
