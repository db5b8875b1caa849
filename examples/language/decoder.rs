//! Greedy decoding. The prompt is one batch of plain jobs, and each later token is a graph's replay.

use kernelyard::{Graph, JobBuilder, Runtime, Symbol, Tensor};

use super::Result;

/// The most tokens that are submitted before any is read, so that the device seldom waits for the host.
const AHEAD: usize = 64;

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
        let mut tokens = prompt.to_vec();
        self.text.rows(..prompt.len())?.write(prompt)?;
        while tokens.len() < prompt.len() + count {
            // Few at first, so that the text starts at once, and a short one wastes few steps.
            let made = tokens.len() - prompt.len();
            let new = tokens.len()..tokens.len() + (3 * made).clamp(1, AHEAD).min(count - made);
            for position in new.clone() {
                if position == prompt.len() {
                    advance(&self.rt, &self.model, &self.text, &0.into(), position)?;
                } else {
                    self.step.replay().arg("past", position - 1).call()?;
                }
            }
            for token in self.text.rows(new)?.read::<u32>()? {
                if ends.contains(&token) {
                    return Ok(tokens);
                }
                tokens.push(token);
            }
            show(&tokens)?;
        }
        Ok(tokens)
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
