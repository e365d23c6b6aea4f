groups:
  - name: gpu-share
    rules:
      - alert: GpuShareJobsFail
        # A short job's series may first appear above zero, which increase() alone would miss.
        expr: |
          sum by (instance, label, outcome) (
            increase(gpu_share_outcomes_total{outcome=~"failed|refused|stopped|lost"}[15m]) > 0
            or (
              gpu_share_outcomes_total{outcome=~"failed|refused|stopped|lost"} > 0
              unless gpu_share_outcomes_total offset 15m
              and on (instance) gpu_share_history_readable offset 15m == 1
            )
          )
        labels:
          severity: warning
        annotations:
          summary: "Jobs of {{ $labels.label }} have ended as {{ $labels.outcome }}"
          description: "`gpu-share history --since 1h --unsuccessful` lists them, with the reasons."

      - alert: GpuShareRefusals
        # A short job's series may first appear above zero, which increase() alone would miss.
        expr: |
          sum by (instance, label) (
            increase(gpu_share_refusals_total[15m]) > 0
            or (
              gpu_share_refusals_total > 0 unless gpu_share_refusals_total offset 15m
              and on (instance) gpu_share_history_readable offset 15m == 1
            )
          )
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.label }} has run into its cap"
          description: See `gpu-share history`, then raise the cap or use `--memory auto`.

      - alert: GpuShareQueueNeverEmpties
        expr: sum by (instance, label) (gpu_share_jobs{state="waiting"}) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "Jobs of {{ $labels.label }} have been waiting for room for 30 minutes"
          description: "`gpu-share status` shows who holds it. Idle workers can give it back with `--idle swap`."

      - alert: GpuShareMemoryOutside
        expr: gpu_share_card_outside_bytes / gpu_share_card_total_bytes > 0.25
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Over a quarter of GPU {{ $labels.gpu }} is in use without a reservation"
          description: Such processes can take room that was promised. Start them with `gpu-share run`.

      - alert: GpuShareWakesOften
        expr: sum by (instance, gpu) (rate(gpu_share_wakes_total[10m])) > 0.5
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "GPU {{ $labels.gpu }} wakes a parked job more than every 2 seconds"
          description: More workers are in use than fit on the card. Lower their caps, or run fewer.

      - alert: GpuShareHistoryUnreadable
        expr: gpu_share_history_readable == 0
        for: 15m
        labels:
          severity: info
        annotations:
          summary: There are no counters, so failures and refusals go unnoticed
          description: The history is off or damaged. `gpu-share history` says which.

      - alert: GpuShareExporterDown
        expr: up{job="gpu-share"} == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: gpu-share's metrics cannot be scraped
          description: The exporter has stopped, or cannot read the ledger. `gpu-share metrics` says which.
