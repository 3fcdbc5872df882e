# When each alert of alerts.yml fires, and when it must not: `promtool test rules alerts_test.yml`.
rule_files: [alerts.yml]
evaluation_interval: 30s

tests:
  - name: Stage 1 is empty from minute 5 to minute 15, and requests pile up
    interval: 1m
    input_series:
      - {series: 'manyworld_pool_ready{instance="a"}', values: 1x4 0x9 1x5}
      - {series: 'manyworld_pool_replicas{instance="a",model="m",stage="0",state="ready"}', values: 2x20}
      - {series: 'manyworld_pool_replicas{instance="a",model="m",stage="1",state="ready"}', values: 2x4 0x9 2x5}
      - {series: 'manyworld_pool_queued_requests{instance="a",model="m"}', values: 3x4 500x9 3x5}
    alert_rule_test:
      - {eval_time: 5m30s, alertname: ManyworldStageEmpty}
      - eval_time: 6m
        alertname: ManyworldStageEmpty
        exp_alerts:
          - exp_labels: {severity: page, instance: a, model: m, stage: "1", state: ready}
            exp_annotations: {summary: Stage 1 of model "m" has no ready replica.}
      - {eval_time: 9m, alertname: ManyworldPoolNotReady}
      - eval_time: 10m
        alertname: ManyworldPoolNotReady
        exp_alerts:
          - exp_labels: {severity: page, instance: a}
            exp_annotations: {summary: The pool at a takes no work. Its /readyz says why.}
      - {eval_time: 15m, alertname: ManyworldStageEmpty}
      - {eval_time: 15m, alertname: ManyworldPoolNotReady}

  - name: An empty stage matters if its model has requests or other replicas, but not once it is retired
    interval: 1m
    input_series:
      - {series: 'manyworld_pool_replicas{model="retired",stage="0",state="ready"}', values: 0x5}
      - {series: 'manyworld_pool_queued_requests{model="retired"}', values: 0x5}
      - {series: 'manyworld_pool_replicas{model="wanted",stage="0",state="ready"}', values: 0x5}
      - {series: 'manyworld_pool_queued_requests{model="wanted"}', values: 1x5}
      - {series: 'manyworld_pool_replicas{model="half",stage="0",state="ready"}', values: 1x5}
      - {series: 'manyworld_pool_replicas{model="half",stage="1",state="ready"}', values: 0x5}
      - {series: 'manyworld_pool_queued_requests{model="half"}', values: 0x5}
    alert_rule_test:
      - eval_time: 5m
        alertname: ManyworldStageEmpty
        exp_alerts:
          - exp_labels: {severity: page, model: wanted, stage: "0", state: ready}
            exp_annotations: {summary: Stage 0 of model "wanted" has no ready replica.}
          - exp_labels: {severity: page, model: half, stage: "1", state: ready}
            exp_annotations: {summary: Stage 1 of model "half" has no ready replica.}

  - name: A queue that stands still is stuck, and one that moves or is empty is not
    interval: 15s
    input_series:
      - {series: 'manyworld_pool_queued_requests{model="stuck"}', values: 500x20}
      - {series: 'manyworld_pool_queue_seconds_count{model="stuck"}', values: 7x20}
      - {series: 'manyworld_pool_queued_requests{model="busy"}', values: 500x20}
      - {series: 'manyworld_pool_queue_seconds_count{model="busy"}', values: 0+10x20}
      - {series: 'manyworld_pool_queued_requests{model="idle"}', values: 0x20}
      - {series: 'manyworld_pool_queue_seconds_count{model="idle"}', values: 7x20}
    alert_rule_test:
      - eval_time: 3m
        alertname: ManyworldRequestsStuck
        exp_alerts:
          - exp_labels: {severity: page, model: stuck}
            exp_annotations: {summary: '500 requests for model "stuck" wait, and none starts.'}

  - name: Timeouts are failures, and cancelled requests are not
    interval: 1m
    input_series:
      - {series: 'manyworld_pool_requests_total{model="bad",outcome="ok"}', values: 0+90x10}
      - {series: 'manyworld_pool_requests_total{model="bad",outcome="timeout"}', values: 0+10x10}
      - {series: 'manyworld_pool_requests_total{model="good",outcome="ok"}', values: 0+49x10}
      - {series: 'manyworld_pool_requests_total{model="good",outcome="cancelled"}', values: 0+50x10}
      - {series: 'manyworld_pool_requests_total{model="good",outcome="timeout"}', values: 0+1x10}
      - {series: 'manyworld_pool_requests_total{model="idle",outcome="timeout"}', values: 5x10}
    alert_rule_test:
      - eval_time: 10m
        alertname: ManyworldRequestsFailing
        exp_alerts:
          - exp_labels: {severity: page, model: bad}
            exp_annotations: {summary: 10% of the requests for model "bad" fail.}

  - name: One request in ten waits for seconds
    interval: 1m
    input_series:
      - {series: 'manyworld_pool_queue_seconds_bucket{model="slow",le="0.524288"}', values: 0+90x15}
      - {series: 'manyworld_pool_queue_seconds_bucket{model="slow",le="4.194304"}', values: 0+100x15}
      - {series: 'manyworld_pool_queue_seconds_bucket{model="slow",le="+Inf"}', values: 0+100x15}
      - {series: 'manyworld_pool_queue_seconds_bucket{model="quick",le="0.524288"}', values: 0+100x15}
      - {series: 'manyworld_pool_queue_seconds_bucket{model="quick",le="+Inf"}', values: 0+100x15}
    alert_rule_test:
      - eval_time: 15m
        alertname: ManyworldQueueSlow
        exp_alerts:
          - exp_labels: {severity: warning, model: slow}
            exp_annotations: {summary: Requests for model "slow" wait for more than a second to start.}

  - name: Stage 0 loses a replica every minute, and stage 1 loses one and has another out
    interval: 1m
    input_series:
      - {series: 'manyworld_pool_replicas_lost_total{model="m",stage="0"}', values: 0+1x10}
      - {series: 'manyworld_pool_replicas_lost_total{model="m",stage="1"}', values: 0x4 1x5}
      - {series: 'manyworld_pool_replicas{model="m",stage="0",state="out"}', values: 0x8 1x1}
      - {series: 'manyworld_pool_replicas{model="m",stage="1",state="out"}', values: 1x10}
    alert_rule_test:
      - eval_time: 10m
        alertname: ManyworldReplicasKeepDying
        exp_alerts:
          - exp_labels: {severity: warning, model: m, stage: "0"}
            exp_annotations: {summary: Stage 0 of model "m" keeps losing replicas.}
      - eval_time: 10m
        alertname: ManyworldReplicaOut
        exp_alerts:
          - exp_labels: {severity: warning, model: m, stage: "1", state: out}
            exp_annotations: {summary: A replica of stage 1 of model "m" is unhealthy.}

  - name: A leader stops answering
    interval: 1m
    input_series:
      - {series: 'up{job="manyworld-pool",instance="a"}', values: 1 0x5}
      - {series: 'up{job="manyworld-pool",instance="b"}', values: 1x6}
      - {series: 'up{job="other",instance="c"}', values: 0x6}
    alert_rule_test:
      - eval_time: 3m
        alertname: ManyworldLeaderDown
        exp_alerts:
          - exp_labels: {severity: page, job: manyworld-pool, instance: a}
            exp_annotations: {summary: The leader a does not answer.}
