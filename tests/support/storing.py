"""One account at a provider that stores files, batches and conversations, and checks what it is sent."""

import email.parser
import email.policy
import itertools
import json
import re

from tests.support.upstream import Raw, Say, json_reply

_ids = itertools.count(1)


def form_of(received):
    """Pairs of a field's name and its text, or for a file its name, its type and its bytes."""
    assert int(received.headers["content-length"]) == len(received.raw)  # providers refuse chunked uploads
    head = f"content-type: {received.headers['content-type']}\r\n\r\n".encode()
    message = email.parser.BytesParser(policy=email.policy.HTTP).parsebytes(head + received.raw)
    assert not message.defects
    pairs = []
    for part in message.iter_parts():
        data, name = part.get_payload(decode=True), part.get_param("name", header="content-disposition")
        filename = part.get_filename()
        pairs.append((name, (filename, part.get_content_type(), data) if filename else data.decode()))
    return pairs


def _error(status, message):
    return json_reply({"error": {"type": "invalid_request_error", "message": message}}, status)


class Account:
    """Set it as an upstream's `answer`. A batch runs until `finish` is called."""

    def __init__(self, model="small-1", page=2):
        self.model, self.page = model, page
        self.things, self.contents, self.lines = {}, {}, {}

    def __call__(self, received):
        found = re.search(
            r"/v1/(files|batches|messages/batches|conversations)(?:/([^/]+))?(?:/(\w+))?", received.path
        )
        if not found:
            return Say("Hello.")
        kind, name, part = found.groups()
        if kind == "messages/batches" and not {"x-api-key", "anthropic-version"} <= received.headers.keys():
            return _error(401, "x-api-key and anthropic-version are required")
        if name is None:
            create = {"files": self._file, "conversations": self._talk}.get(kind, self._batch)
            return self._list(kind, received) if received.method == "GET" else create(kind, received)
        if self.things.get(name, ("",))[0] != kind:
            return _error(404, "No such object")
        if part == "items":
            added = [{"id": f"msg_{next(_ids)}"} | each for each in received.body.get("items", ())]
            self.contents[name] += added
            return json_reply({"object": "list", "data": added or self.contents[name], "has_more": False})
        if part in ("content", "results"):
            data = self.contents[name]
            pieces = [data[at : at + 50_000] for at in range(0, len(data), 50_000)]
            return Raw(pieces, content_type="application/octet-stream")
        if received.method == "DELETE":
            del self.things[name]
            return json_reply({"id": name, "deleted": True})
        return json_reply(self.things[name][1])

    def finish(self, name, *tokens, status="completed"):
        """Each request's input and output tokens, or None for one that fails."""
        kind, batch = self.things[name]
        results = []
        for line, used in zip(self.lines[name], tokens, strict=False):
            if kind == "batches":
                usage = used and {"prompt_tokens": used[0], "completion_tokens": used[1]}
                body = (
                    {"model": self.model, "choices": [], "usage": usage} if used else {"error": {"code": 1}}
                )
                result = {"response": {"status_code": 200 if used else 400, "body": body}, "error": None}
            else:
                usage = used and {"input_tokens": used[0], "output_tokens": used[1]}
                message = {"type": "message", "model": self.model, "content": [], "usage": usage}
                result = {
                    "result": {"type": "succeeded", "message": message} if used else {"type": "expired"}
                }
            results.append(json.dumps({"custom_id": line["custom_id"]} | result) + "\n")
        data = "".join(results).encode()
        if kind == "batches":
            output = self._keep("files", data, purpose="batch_output")["id"] if results else None
            batch |= {"status": status, "output_file_id": output}
        else:
            self.contents[name] = data
            batch |= {"processing_status": "ended", "results_url": "http://127.0.0.1:9/elsewhere"}

    def _keep(self, kind, content, **fields):
        thing = {"id": f"{kind[-5:]}_{next(_ids)}", "created_at": 1, **fields}
        self.things[thing["id"]], self.contents[thing["id"]] = (kind, thing), content
        return thing

    def _list(self, kind, received):
        things, query = [thing for of, thing in reversed(self.things.values()) if of == kind], received.query
        is_beta = "files-api" in received.headers.get("anthropic-beta", "")
        if kind == "files" and "anthropic-version" in received.headers and not is_beta:
            if query.keys() - {"limit", "page", "beta"}:
                return _error(400, "Unknown parameter")
            end = int(query.get("page", "page_0")[5:]) + self.page
            following = f"page_{end}" if things[end:] else None
            return json_reply({"data": things[end - self.page : end], "next_page": following})
        if after := query.get("after") or query.get("after_id"):
            things = things[[each["id"] for each in things].index(after) + 1 :]
        return json_reply(
            {"object": "list", "data": things[: self.page], "has_more": len(things) > self.page}
        )

    def _file(self, kind, received):
        form = dict(form_of(received))
        if ("purpose" in form) == ("anthropic-version" in received.headers):
            return _error(400, "purpose is OpenAI's, and required there")
        filename, _, data = form["file"]
        return json_reply(self._keep(kind, data, filename=filename, bytes=len(data)))

    def _talk(self, kind, received):
        items = [{"id": f"msg_{next(_ids)}"} | each for each in received.body.get("items", ())]
        return json_reply(self._keep(kind, items))

    def _batch(self, kind, received):
        if kind == "batches":
            lines = [json.loads(each) for each in self.contents[received.body["input_file_id"]].splitlines()]
            bodies, state = [each["body"] for each in lines], {"status": "validating"}
            assert {each["url"] for each in lines} == {received.body["endpoint"]}
        else:
            lines = received.body["requests"]
            bodies, state = [each["params"] for each in lines], {"processing_status": "in_progress"}
        if {each["model"] for each in bodies} != {self.model}:
            return _error(400, "No such model")
        batch = self._keep(kind, None, **state)
        self.lines[batch["id"]] = lines
        return json_reply(batch)
