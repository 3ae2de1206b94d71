from cases.rl import case

REWRITING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content[-4:] if m.role == 'assistant' and not loop.last else m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
"""It keeps only the end of an earlier answer, as others keep only what follows its reasoning."""


class Talk:
    """It answers anything, so even a random model has episodes of one to three turns."""

    def reset(self, completion):
        self.left = len(completion) % 3
        return f" in {self.left}"

    def respond(self, text):
        self.left -= 1
        return f"{len(text)} red" if self.left >= 0 else None


def episodes(method, family="llama", template=None, **settings):
    def make(tiny, folder):
        more = {"environment": f"{__file__}:Talk", "max_length": 128}
        if template:
            (folder / "template.jinja").write_text(template)
            more["template"] = str(folder / "template.jinja")
        return case(method, family, **more | settings)(tiny, folder)

    return make


CASES = {"ppo-episodes": episodes("ppo", template=REWRITING)}
