"""A stand-in for the Hugging Face Hub on loopback, for its real client."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serving_hub(repository, folder, monkeypatch):
    """Gives the paths that are asked for."""
    from huggingface_hub import constants

    asked = set()

    class Repository(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.add(self.path)
            file, is_known = folder / self.path.rpartition("/")[2], self.path.startswith(f"/{repository}/resolve/")
            body = file.read_bytes() if is_known and file.is_file() else b""
            self.send_response(200 if body else 404)
            error = {"X-Error-Code": "EntryNotFound" if is_known else "RepoNotFound"}
            headers = {"X-Repo-Commit": "1" * 40, "Content-Length": len(body)}
            for name, value in (headers | ({"ETag": f'"{hashlib.sha1(body).hexdigest()}"'} if body else error)).items():
                self.send_header(name, value)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Repository) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        try:
            yield asked
        finally:
            server.shutdown()
