//! From a prompt to tokens, and from tokens to text as they come.

use std::io::Write;
use std::time::Instant;

use tokenizers::Tokenizer;

use super::Result;

pub struct Prompt {
    text: String,
    pub tokens: Vec<u32>,
    /// Without one, the text's bytes are its tokens, and new tokens are printed as numbers.
    tokenizer: Option<Tokenizer>,
}

impl Prompt {
    pub fn new(text: &str, tokenizer: Option<Tokenizer>) -> Result<Self> {
        if text.is_empty() {
            return Err("the prompt is empty".into());
        }
        let tokens = match &tokenizer {
            Some(tokenizer) => tokenizer.encode(text, true)?.get_ids().to_vec(),
            None => text.bytes().map(u32::from).collect(),
        };
        Ok(Self { text: text.into(), tokens, tokenizer })
    }

    /// Streams the first round's text, and prints each round's speed. `generate` returns the prompt's
    /// tokens and the new ones, and shows all so far on its way.
    pub fn print_rounds(
        &self,
        rounds: usize,
        mut generate: impl FnMut(&mut dyn FnMut(&[u32]) -> Result<()>) -> Result<Vec<u32>>,
    ) -> Result<()> {
        let mut first: Option<Vec<u32>> = None;
        for round in 0..rounds {
            let started = Instant::now();
            let tokens = match &self.tokenizer {
                Some(tokenizer) if round == 0 => {
                    let mut stream = TextStream::new(tokenizer, &self.tokens)?;
                    print(&self.text)?;
                    let tokens = generate(&mut |tokens| print(&stream.advance(tokens)?))?;
                    print(&(stream.finish(&tokens)? + "\n"))?;
                    tokens
                }
                _ => generate(&mut |_| Ok(()))?,
            };
            let new = &tokens[self.tokens.len()..];
            let speed = new.len() as f64 / started.elapsed().as_secs_f64();
            if round == 0 && self.tokenizer.is_none() {
                print(&format!("{new:?}\n"))?;
            }
            eprintln!("{speed:.1} tokens/s, with the prompt's time");
            let first = first.get_or_insert_with(|| new.to_vec());
            if first != new {
                let same = first.iter().zip(new).take_while(|(a, b)| a == b).count();
                eprintln!("These tokens differ from the first round's after {same}.");
            }
        }
        Ok(())
    }
}

/// The length of the prompt with `count` tokens more, if the model's context holds that.
pub fn check_length(prompt: &[u32], count: usize, context: usize) -> Result<usize> {
    let (given, length) = (prompt.len(), prompt.len().saturating_add(count));
    if given == 0 {
        return Err("the prompt has no tokens".into());
    }
    if length > context {
        return Err(format!(
            "the prompt's {given} tokens and --tokens {count} exceed the model's context of {context}"
        )
        .into());
    }
    Ok(length)
}

fn print(text: &str) -> Result<()> {
    let mut out = std::io::stdout();
    out.write_all(text.as_bytes())?;
    Ok(out.flush()?)
}

/// Gives the text that each new token adds. A token's text depends on its neighbours, so all are
/// decoded together.
struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    shown: String,
}

impl<'a> TextStream<'a> {
    fn new(tokenizer: &'a Tokenizer, prompt: &[u32]) -> Result<Self> {
        Ok(Self { tokenizer, shown: tokenizer.decode(prompt, false)? })
    }

    /// Holds back the last character if the next token may complete it.
    fn advance(&mut self, tokens: &[u32]) -> Result<String> {
        let text = self.tokenizer.decode(tokens, false)?;
        Ok(self.unseen(text.trim_end_matches(char::REPLACEMENT_CHARACTER)))
    }

    fn finish(mut self, tokens: &[u32]) -> Result<String> {
        let text = self.tokenizer.decode(tokens, false)?;
        Ok(self.unseen(&text))
    }

    fn unseen(&mut self, text: &str) -> String {
        // The text can shrink: some decoders replace a whole run of bytes while its end is missing.
        let same = text.chars().zip(self.shown.chars()).take_while(|(new, old)| new == old);
        let unseen = &text[same.map(|(each, _)| each.len_utf8()).sum::<usize>()..];
        if !unseen.is_empty() {
            self.shown = text.into();
        }
        unseen.into()
    }
}

#[test]
fn a_character_that_is_split_over_tokens_is_shown_once_it_is_whole() {
    let vocab = (0..256).map(|byte| (format!("<0x{byte:02X}>"), byte.into()));
    let tokenizer = serde_json::json!({
        "decoder": { "type": "ByteFallback" },
        "model": { "type": "BPE", "vocab": serde_json::Map::from_iter(vocab), "merges": [] },
    });
    let tokenizer = Tokenizer::from_bytes(tokenizer.to_string()).unwrap();
    let tokens = Vec::from_iter("aé🦀b".bytes().map(u32::from));

    let mut stream = TextStream::new(&tokenizer, &tokens[..1]).unwrap();
    let pieces = Vec::from_iter((2..=8).map(|end| stream.advance(&tokens[..end]).unwrap()));
    assert_eq!(pieces, ["", "é", "", "", "", "🦀", "b"]);
    assert_eq!(stream.finish(&tokens).unwrap(), "");

    let cut_short = TextStream::new(&tokenizer, &[]).unwrap().finish(&tokens[1..2]).unwrap();
    assert_eq!(cut_short, "\u{FFFD}");
}
