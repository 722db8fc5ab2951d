"""A small model behind POST /v1/chat/completions, where a trainer would have vLLM or SGLang.

python examples/worker_rollout/endpoint.py [--port N] [--model NAME]

It serves one request at a time, and prints a line of JSON for each.
"""

import argparse
import json
import os
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import islice
from typing import Any

os.environ.setdefault("OMP_NUM_THREADS", "1")  # Before NumPy loads.

from model import Model

MAX_REQUEST_BYTES = 8192
MAX_TOKENS = 256


def complete(model: Model, request: dict[str, Any]) -> dict[str, Any]:
    said = (f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in request["messages"])
    prompt = model.tokenizer.encode("".join(said) + "<|im_start|>assistant\n").ids
    most = min(request.get("max_tokens", MAX_TOKENS), MAX_TOKENS)
    tokens, text, stop = [], "", request.get("stop")
    for token in islice(model.sample(prompt, request.get("temperature", 1)), most):
        tokens.append(token)
        text = model.tokenizer.decode(tokens)
        if stop and stop in text:
            text = text.partition(stop)[0]
            break
    print(json.dumps({"user": request.get("user"), "content": text}), flush=True)
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": text},
        "finish_reason": "length" if len(tokens) == most else "stop",
    }
    return {"object": "chat.completion", "model": request.get("model"), "choices": [choice]}


def serve(model: Model, port: int) -> None:
    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_POST(self) -> None:
            if self.path != "/v1/chat/completions":
                return self.send_error(404)
            try:
                if not 0 < (size := int(self.headers["Content-Length"])) <= MAX_REQUEST_BYTES:
                    return self.send_error(413)
                body = json.dumps(complete(model, json.loads(self.rfile.read(size)))).encode()
            except (ValueError, KeyError, TypeError) as error:
                return self.send_error(400, explain=repr(error))
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)
            return None

        def log_request(self, *_: object) -> None:
            pass

    HTTPServer.request_queue_size = 128
    with HTTPServer(("127.0.0.1", port), Handler) as server:
        print(f"http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Serve a small model as OpenAI's API would.")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    given = parser.parse_args()
    serve(Model(given.model), given.port)
