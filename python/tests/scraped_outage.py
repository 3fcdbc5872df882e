"""Has a real Prometheus watch a pool through an outage, and prints the alerts that page.

test_alerts.py runs it in a network namespace that has only loopback: scraped_outage.py FOLDER,
where FOLDER has the rules as rules.yml.
"""

import contextlib
import json
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from pathlib import Path

import numpy as np

from manyworld.serving import Pool
from support import PATIENCE, eventually, script

PROMETHEUS = "127.0.0.1:9090"
REPLICA = """
from manyworld.serving import Replica
Replica(sys.argv[1], stage=int(sys.argv[2]), model="m").run(lambda request: request)
"""


def query(expression):
    url = f"http://{PROMETHEUS}/api/v1/query?" + urllib.parse.urlencode({"query": expression})
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, timeout=PATIENCE) as response:
        return json.load(response)["data"]["result"]


def wait_for(expression):
    def holds():
        time.sleep(0.05)
        with contextlib.suppress(OSError):  # It is still starting.
            return query(expression)

    print("waiting for", expression, file=sys.stderr)
    eventually(holds)


def wait_for_alerts(*names):
    for name in names:
        wait_for(f'ALERTS{{alertname="Manyworld{name}",alertstate="firing"}}')


def report(phase):
    alerts = [found["metric"] for found in query('ALERTS{alertstate="firing",severity="page"}')]
    print(json.dumps([phase, {alert["alertname"]: alert.get("stage") for alert in alerts}]))


def start_prometheus(stack, folder, target):
    config = {
        "global": {"scrape_interval": "200ms", "evaluation_interval": "200ms"},
        "rule_files": ["rules.yml"],
        "scrape_configs": [
            {"job_name": "manyworld-pool", "static_configs": [{"targets": [target]}]}
        ],
    }
    (folder / "config.yml").write_text(json.dumps(config))
    flags = [
        f"--config.file={folder}/config.yml",
        f"--storage.tsdb.path={folder}/data",
        f"--web.listen-address={PROMETHEUS}",
        "--log.level=warn",
    ]
    stack.callback(stack.enter_context(subprocess.Popen(["prometheus", *flags])).kill)


def main(stack, folder):
    assert not subprocess.check_output(["ip", "route"]), "it needs a network namespace of its own"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    pool = stack.enter_context(Pool("127.0.0.1:0", stages=2, http="127.0.0.1:0"))
    start_prometheus(stack, folder, pool.http_address)

    def add_replica(stage):
        return stack.enter_context(script(REPLICA, pool.address, stage))

    add_replica(0)
    victim = add_replica(1)
    pool.submit(np.zeros(1), model="m", timeout=PATIENCE).wait()
    wait_for('manyworld_pool_requests_total{outcome="ok"} == 1 unless on () ALERTS')
    report("healthy")

    victim.kill()
    eventually(lambda: pool.status().replicas_lost == 1)
    stuck = [pool.submit(np.zeros(1), model="m") for _ in range(500)]
    wait_for_alerts("StageEmpty", "PoolNotReady", "RequestsStuck")
    report("outage")

    add_replica(1)
    for work in stuck:
        work.wait()
    wait_for(
        'manyworld_pool_requests_total{outcome="ok"} == 501 unless on () ALERTS{severity="page"}'
    )
    report("healed")

    pool.close()
    wait_for_alerts("LeaderDown")
    report("closed")


if __name__ == "__main__":
    with contextlib.ExitStack() as cleanup:
        main(cleanup, Path(sys.argv[1]))
