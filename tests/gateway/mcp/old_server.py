"""A stdio server of the 2025 revisions, with the habits of real ones: it is noisy, and may be careless."""

import json
import os
import subprocess
import sys
from pathlib import Path


def say(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def answer(id_, value):
    say(id=id_, result={"content": [{"type": "text", "text": json.dumps(value)}]})


print("Starting the server...", flush=True)
print("noise " * 100_000, file=sys.stderr, flush=True)
held, asking = [], None
for line in sys.stdin:
    message = json.loads(line)
    id_, method, params = message.get("id"), message.get("method"), message.get("params", {})
    if method == "initialize":
        say(
            id=id_,
            result={
                "protocolVersion": "2025-06-18",
                "capabilities": {},
                "serverInfo": {"name": "old", "version": "1"},
            },
        )
    elif method is None:
        answer(asking, message.get("result") or message["error"])
    elif method == "resources/subscribe":
        say(id=id_, result={})
    elif method == "subscriptions/listen":  # of 2026, in which this is how a server ends one
        say(method="notifications/cancelled", params={"requestId": id_})
    elif method != "tools/call":
        if id_ is not None:
            say(id=id_, error={"code": -32602, "message": "Invalid request parameters"})
    elif params["name"] == "crash":
        sys.exit("the database is gone")
    elif params["name"] == "hold":  # it is answered after the next call
        held.append((id_, params["arguments"]))
        say(method="notifications/progress", params={"progressToken": params["_meta"]["progressToken"]})
    elif params["name"] == "ask":
        asking = id_
        say(id=0, method="elicitation/create", params={"message": "Why?"})
    elif params["name"] == "child":
        answer(
            id_,
            subprocess.Popen(
                ["sleep", "60"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            ).pid,
        )
    elif params["name"] != "hang":
        say(method="notifications/resources/updated", params={"uri": "file:///a"})
        say(method="notifications/tools/list_changed")
        answer(
            id_, {"pid": os.getpid(), "cwd": str(Path.cwd()), "env": dict(os.environ), **params["arguments"]}
        )
        while held:
            answer(*held.pop())
