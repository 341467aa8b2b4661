"""Images, videos, streams and URLs, in and out."""
