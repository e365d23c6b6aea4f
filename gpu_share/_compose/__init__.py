"""Settings turned into what containers need: a Compose override, or flags for one container."""
