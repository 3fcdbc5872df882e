# Prometheus alerts for pools, as docs/metrics.md describes them. Add this file to `rule_files`, and
# scrape the leaders in a job named manyworld-pool.
groups:
  - name: manyworld
    rules:
      - alert: ManyworldLeaderDown
        expr: up{job="manyworld-pool"} == 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: The leader {{ $labels.instance }} does not answer.

      - alert: ManyworldPoolNotReady
        expr: manyworld_pool_ready == 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: The pool at {{ $labels.instance }} takes no work. Its /readyz says why.

      # A model that has been retired has neither replicas nor requests, and raises no alert.
      - alert: ManyworldStageEmpty
        expr: |
          manyworld_pool_replicas{state="ready"} == 0
          and ignoring (stage, state) (
            manyworld_pool_queued_requests > 0
            or sum without (stage, state) (manyworld_pool_replicas) > 0
          )
        for: 1m
        labels: {severity: page}
        annotations:
          summary: Stage {{ $labels.stage }} of model "{{ $labels.model }}" has no ready replica.

      - alert: ManyworldRequestsStuck
        expr: |
          manyworld_pool_queued_requests > 0
          and increase(manyworld_pool_queue_seconds_count[1m]) == 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: '{{ $value }} requests for model "{{ $labels.model }}" wait, and none starts.'

      - alert: ManyworldRequestsFailing
        expr: |
          sum without (outcome) (rate(manyworld_pool_requests_total{outcome!~"ok|cancelled"}[5m]))
          / sum without (outcome) (rate(manyworld_pool_requests_total[5m]))
          > 0.05
        for: 5m
        labels: {severity: page}
        annotations:
          summary: '{{ $value | humanizePercentage }} of the requests for model "{{ $labels.model }}" fail.'

      - alert: ManyworldQueueSlow
        expr: histogram_quantile(0.99, rate(manyworld_pool_queue_seconds_bucket[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests for model "{{ $labels.model }}" wait for more than a second to start.

      - alert: ManyworldReplicasKeepDying
        expr: increase(manyworld_pool_replicas_lost_total[10m]) > 3
        labels: {severity: warning}
        annotations:
          summary: Stage {{ $labels.stage }} of model "{{ $labels.model }}" keeps losing replicas.

      - alert: ManyworldReplicaOut
        expr: manyworld_pool_replicas{state="out"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A replica of stage {{ $labels.stage }} of model "{{ $labels.model }}" is unhealthy.
