//! Greedy decoding. The prompt is one batch of plain jobs, and each later token is a graph's replay.

use kernelyard::{Graph, JobBuilder, Runtime, Symbol, Tensor};

use super::Result;

/// The most tokens that are read at once.
const BURST: usize = 16;

pub trait Model {
    /// Takes in the tokens that follow the first `past`, and gives the logits of the one after them.
    /// It only submits jobs, and waits for none.
    fn forward(&self, tokens: &Tensor, past: &Symbol) -> kernelyard::Result<Tensor>;
}

pub struct Decoder<M> {
    rt: Runtime,
    pub model: M,
    /// The text's tokens. They stay on the device, where each step finds the one before.
    text: Tensor,
    step: Graph,
}

impl<M: Model> Decoder<M> {
    /// A decoder for texts of up to `length` tokens.
    pub fn new(rt: &Runtime, model: M, length: usize) -> Result<Self> {
        let text = rt.zeros::<u32>([length.max(2)])?;
        let recording = rt.record("step")?;
        advance(rt, &model, &text, &recording.scalar("past", 0)?, 1)?;
        Ok(Self { rt: rt.clone(), step: recording.finish(&[])?, model, text })
    }

    /// The prompt and `count` tokens more, or those before the first of `ends`. `show` hears of all
    /// so far, every few.
    pub fn generate(
        &self,
        prompt: &[u32],
        count: usize,
        ends: &[u32],
        mut show: impl FnMut(&[u32]) -> Result<()>,
    ) -> Result<Vec<u32>> {
        let (mut tokens, length) = (prompt.to_vec(), prompt.len() + count);
        self.text.rows(..prompt.len())?.write(prompt)?;
        // The next burst is submitted before one is read, so the device never waits for the host.
        let mut next = self.burst(prompt.len(), tokens.len(), length)?;
        while let Some(burst) = next {
            next = self.burst(prompt.len(), tokens.len() + burst.shape()[0], length)?;
            for token in burst.read::<u32>()? {
                if ends.contains(&token) {
                    return Ok(tokens);
                }
                tokens.push(token);
            }
            show(&tokens)?;
        }
        Ok(tokens)
    }

    /// Submits the steps of some tokens from `start` on, unless the text ends there. Returns a copy of
    /// those tokens, which can be read while later steps run.
    fn burst(&self, prompt: usize, start: usize, length: usize) -> Result<Option<Tensor>> {
        if start == length {
            return Ok(None);
        }
        // Few at first, so that the text starts at once, and a short one wastes few steps.
        let new = start..length.min(start + (start - prompt).clamp(1, BURST));
        for position in new.clone() {
            if position == prompt && prompt > 1 {
                advance(&self.rt, &self.model, &self.text, &0.into(), prompt)?;
            } else {
                self.step.replay().arg("past", position - 1).call()?;
            }
        }
        Ok(Some(out(self.rt.job("copy").arg("x", &self.text.rows(new)?))?))
    }

    /// What serves each of a step's jobs and groups, a line each.
    pub fn explain(&self) -> Result<String> {
        Ok(self.step.explain()?.iter().map(|step| format!("{step}\n")).collect())
    }
}

/// Takes in `count` of the text's tokens after the first `past`, and writes the next.
fn advance(
    rt: &Runtime,
    model: &impl Model,
    text: &Tensor,
    past: &Symbol,
    count: usize,
) -> kernelyard::Result<()> {
    let logits = model.forward(&text.narrow(0, past, count)?, past)?;
    let next = text.narrow(0, past + count, 1)?;
    rt.job("argmax_rows").arg("x", &logits).arg("out", &next).submit().map(drop)
}

/// Submits a job, and returns its output.
pub fn out(job: JobBuilder<'_>) -> kernelyard::Result<Tensor> {
    job.call()?.tensor("out")
}
