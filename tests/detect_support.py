"""Small videos, a run's files, and a web server on loopback, for the tests of detection."""

import base64
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import cv2
import numpy as np

PHOTOS = "datasets/coco128/images/train2017"
ZEBRA, GIRAFFES, STREET = "000000000034.jpg", "000000000025.jpg", "000000000532.jpg"
LOGIN = "admin:s3cret"


def write_video(path, frames, rate=10.0):
    """From BGR `frames`: MPEG-4, or Motion JPEG in an .avi."""
    codec = cv2.VideoWriter.fourcc(*("MJPG" if path.suffix == ".avi" else "mp4v"))
    writer = cv2.VideoWriter(str(path), codec, rate, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(frame)
    writer.release()
    return path


def play(path):
    """The BGR frames that decode, and the rate."""
    capture, frames = cv2.VideoCapture(str(path)), []
    while (frame := capture.read()[1]) is not None:
        frames.append(frame)
    return frames, capture.get(cv2.CAP_PROP_FPS)


def predictions(folder):
    return json.loads((folder / "predictions.json").read_text(encoding="utf-8"))


def rows_of(entry):
    """(n, 6) corners, confidence and class, from an entry of predictions.json."""
    keys = "xmin", "ymin", "xmax", "ymax", "confidence", "class"
    return np.array([[one[key] for key in keys] for one in entry["detections"]]).reshape(-1, 6)


def names_in(entry):
    return [one["name"] for one in entry["detections"]]


def files_in(folder):
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("[!.]*") if file.is_file())


@contextmanager
def serving(pages, login=None):
    """Yield the host:port of a server. A page is bytes, a bytearray to send without its length, or a list of JPEGs
    to send as an MJPEG stream.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            page = pages.get(self.path.partition("?")[0])
            if login and self.headers["Authorization"] != "Basic " + base64.b64encode(login.encode()).decode():
                self.answer(401, {"WWW-Authenticate": 'Basic realm="camera"', "Content-Length": "0"})
            elif page is None:
                self.answer(404, {"Content-Length": "0"})
            elif isinstance(page, bytearray):
                self.answer(200, {}, page)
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
