# Copy to .github/, so that actionlint knows the label of your runners.
self-hosted-runner:
  labels: [gpu]
