"""Pictures to show a model."""

import base64
import io

from PIL import Image, ImageDraw, ImageFont

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def save(image, form="PNG", **options):
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


def sign(text, colour="white"):
    image = Image.new("RGB", (400, 200), colour)
    ImageDraw.Draw(image).text((200, 100), text, "black", ImageFont.load_default(72), "mm")
    return image


def encoded(image):
    return base64.b64encode(image if isinstance(image, bytes) else save(image)).decode()


def chat(*parts):
    """One message from the user, of texts and pictures."""

    def part(each):
        if isinstance(each, str):
            return {"type": "text", "text": each}
        return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(each)}"}}

    return [{"role": "user", "content": [part(each) for each in parts]}]
