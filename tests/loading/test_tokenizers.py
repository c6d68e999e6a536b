"""A hub model's tokenizer, as it was written for 4.33."""

import pytest
import transformers


@pytest.fixture
def tokenizer(installed):
    class Letters(transformers.PreTrainedTokenizer):
        model_input_names = ("input_ids", "attention_mask")

        def __init__(self, **kwargs):
            super().__init__(pad_token="_", additional_special_tokens=["!"], **kwargs)
            self.letters = "_abc!"

        @property
        def vocab_size(self):
            return len(self.letters)

        def get_vocab(self):
            return {self.letters[index]: index for index in range(self.vocab_size)}

        def _tokenize(self, text):
            return list(text)

        def _convert_token_to_id(self, token):
            return self.letters.index(token)

        def _convert_id_to_token(self, index):
            return self.letters[index]

        def _pad(
            self,
            encoded_inputs,
            max_length=None,
            padding_strategy=None,
            pad_to_multiple_of=None,
            return_attention_mask=None,
        ):
            ids = encoded_inputs["input_ids"]
            padding = [0] * ((max_length or 0) - len(ids))
            return {"input_ids": padding + ids if self.padding_side == "left" else ids + padding}

    return Letters(padding_side="left")


def test_vocabulary_may_be_loaded_after_the_base_constructor(tokenizer):
    assert tokenizer("ab!")["input_ids"] == [1, 2, 4]
    assert (len(tokenizer), tokenizer.pad_token_id, tokenizer.additional_special_tokens_ids) == (5, 0, [4])


def test_old_methods_and_padding(tokenizer):
    assert tokenizer.batch_encode_plus(["abc", "c"], padding=True)["input_ids"] == [[1, 2, 3], [0, 0, 3]]
    assert tokenizer.batch_encode_plus([[1, 2]], is_split_into_words=True)["input_ids"] == [[1, 2]]
    assert tokenizer.encode_plus(["a", "c"], "b")["input_ids"] == [1, 3, 2]
