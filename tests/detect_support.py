"""Small videos, and a web server on loopback, for the tests of detection."""

import base64
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import cv2

PHOTOS = "datasets/coco128/images/train2017"
ZEBRA, GIRAFFES, DINNER = "000000000034.jpg", "000000000025.jpg", "000000000397.jpg"
LOGIN = "admin:s3cret"


def write_video(path, photo, frames, rate=10.0, size=(192, 128)):
    image = cv2.resize(cv2.imread(str(photo)), size)
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), rate, size)
    for _ in range(frames):
        writer.write(image)
    writer.release()
    return path


def play(path):
    """The count of frames that decode, and the rate."""
    capture, count = cv2.VideoCapture(str(path)), 0
    while capture.read()[0]:
        count += 1
    return count, capture.get(cv2.CAP_PROP_FPS)


def predictions(folder):
    return json.loads((folder / "predictions.json").read_text(encoding="utf-8"))


def files_in(folder):
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())


@contextmanager
def serving(pages, login=None):
    """Yield the host:port of a server. A page is bytes, or a list of JPEGs to send as an MJPEG stream."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            page = pages.get(self.path.partition("?")[0])
            if login and self.headers["Authorization"] != "Basic " + base64.b64encode(login.encode()).decode():
                self.answer(401, {"WWW-Authenticate": 'Basic realm="camera"', "Content-Length": "0"})
            elif page is None:
                self.answer(404, {"Content-Length": "0"})
            elif isinstance(page, bytes):
                self.answer(200, {"Content-Length": str(len(page))}, page)
            else:
                head = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n"
                body = b"".join(head % len(jpeg) + jpeg + b"\r\n" for jpeg in page)
                self.answer(200, {"Content-Type": "multipart/x-mixed-replace; boundary=frame"}, body)

        def answer(self, status, headers, body=b""):
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            with suppress(ConnectionError):
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
