class Talk:
    def reset(self, completion):
        self.left = len(completion) % 3

    def respond(self, text):
        self.left -= 1
        return "red" if self.left >= 0 else None
