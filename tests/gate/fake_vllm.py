"""Stands in for `vllm serve` in either role or neither, with the faults named in FAKE_FAULTS.

A fault is `name` or `role:name`. Ranks are real processes, and write their status entries to files
in FAKE_STATE, where `fake_gate.py` reads them.
"""

import argparse
import json
import math
import os
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("command")
parser.add_argument("model", type=Path)
parser.add_argument("--port", type=int)
parser.add_argument("--additional-config", type=json.loads, default={})
parser.add_argument("--enforce-eager", action="store_true")
parser.add_argument("--dbo-decode-token-threshold", type=int, default=math.inf)
args, _ = parser.parse_known_args()
afd = args.additional_config.get("afd", {})
role, state = afd.get("role", "baseline"), Path(os.environ["FAKE_STATE"])
served = state / f"served-{afd.get('port')}"
published = state / f"{role}-{afd.get('port')}.json"
stop_signals = []  # Not an Event: a handler that sets one can deadlock the thread that waits on it.


def faulty(name):
    return bool({name, f"{role}:{name}"} & set(os.environ["FAKE_FAULTS"].split()))


def note(event):
    with (state / "events").open("a") as events:
        events.write(f"{event} {role}\n")


def sleeper(**options):
    return subprocess.Popen(["sleep", "60"], **options)


def entry(rank, process):
    work = int(served.exists() and not (faulty("idle-rank") and rank == 1))
    common = {"role": role, "rank": rank, "pid": process.pid, "state": "ready"}
    if role == "ffn":
        mode = "async" if afd.get("async") else "sync"
        return {**common, "mode": mode, "requests": work, "batches": work, "tokens": work}
    graph = not args.enforce_eager and not faulty("no-replay")
    split = args.dbo_decode_token_threshold <= 16
    keeps = afd.get("resident_experts") != "0" or faulty("keeps-experts")
    picks = {"resident_picks": 2 * keeps, "fetched_picks": 3 * keeps, "sent_picks": 4}
    stuck = {name: 0 for name in picks if faulty(f"no-{name}") and rank == 1}
    return {
        **common,
        "transports": ["local" if afd["connector"] == "auto" else "collective"],
        "steps": work,
        "graph_steps": work * graph,
        "split_steps": work * split,
        "split_graph_steps": work * graph * split,
        "failovers": 0,
        **{name: work * count for name, count in (picks | stuck).items()},
    }


def completion(body):
    prompt = body["prompt"]
    prompt = [len(word) for word in prompt.split()] if isinstance(prompt, str) else prompt
    value = math.nan if faulty("nan") else -2.0 if (args.model / "swapped").exists() else -1.0
    new = [7] * (body["max_tokens"] - faulty("short"))
    return {
        "prompt_token_ids": prompt,
        "token_ids": new,
        "prompt_logprobs": [{str(token): {"logprob": value}} for token in prompt],
        "logprobs": {"top_logprobs": [{f"token_id:{token}": value} for token in new]},
    }


class Handler(BaseHTTPRequestHandler):
    def reply(self, status, body=b""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        self.reply(503 if faulty("never-ready") else 200)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        note("request")
        served.touch()
        if faulty("dies-serving"):
            os._exit(3)
        if faulty("hangs"):
            time.sleep(60)
        status = 500 if faulty("errors") else 200
        self.reply(status, json.dumps({"choices": [completion(body)]}).encode())

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64


def publish(ranks):
    draft = published.with_suffix(".new")
    draft.write_text(json.dumps([entry(*rank) for rank in enumerate(ranks)]))
    draft.replace(published)


signal.signal(signal.SIGTERM, lambda number, _: stop_signals.append(number))
note("start")
if faulty("dies-starting"):
    sys.exit("no such kernel")
if faulty("leaks"):
    sleeper(start_new_session=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
ranks = [sleeper() for _ in range(afd.get(f"num_{role}_ranks", 0))]
publish(ranks)
threading.Thread(
    target=Server(("127.0.0.1", args.port), Handler).serve_forever, daemon=True
).start()
while not stop_signals:
    time.sleep(0.02)
    ranks = [rank if rank.poll() is None else sleeper() for rank in ranks]  # As the real one does.
    publish(ranks)
note("stop")
if faulty("ignores-sigterm"):
    time.sleep(60)
if faulty("stops-slowly"):
    time.sleep(0.7)
if faulty("kills-a-rank"):
    print("Killed ffn 0, which did not stop in time.")
for rank in ranks:
    rank.terminate()
    rank.wait(5)
# A later scenario may draw the same ports.
for path in (served, published):
    path.unlink(missing_ok=True)
note("stopped")
