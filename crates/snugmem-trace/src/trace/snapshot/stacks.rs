//! Reduces each stack to the few lines that matter.

use foldhash::HashMap;

use super::code::{self, Owner};
use super::record::{Field, fields};
use crate::show;
use crate::trace::Cause;
use crate::trace::pickle::{Object, Pickle};
use crate::trace::recording::{Line, LineId, Stack};

const MOST_NAME_CHARS: usize = 200;

/// A frame's file, line and function.
type Content<'a> = (&'a [u8], u64, &'a [u8]);

/// A frame of Python code.
#[derive(Clone, Copy)]
struct Frame {
    line: LineId,
    owner: Owner,
    works_on_a_model: bool,
}

pub(super) struct Stacks<'a> {
    pickle: &'a Pickle,
    frames: HashMap<Object, Option<Frame>>,
    /// Older versions write a frame afresh each time, so it is also known by what it says.
    by_content: HashMap<Content<'a>, Option<Frame>>,
    /// Many events may share one list of frames.
    stacks: HashMap<Option<Object>, Option<Stack>>,
    lines: Vec<Line>,
}

impl<'a> Stacks<'a> {
    pub(super) fn new(pickle: &'a Pickle) -> Self {
        Self {
            pickle,
            frames: HashMap::default(),
            by_content: HashMap::default(),
            stacks: HashMap::default(),
            lines: Vec::new(),
        }
    }

    pub(super) fn into_lines(self) -> Vec<Line> {
        self.lines
    }

    /// Reads a list of frames, innermost first. One with no Python in it is no stack.
    pub(super) fn read(&mut self, field: Field<'_>) -> Result<Option<Stack>, Cause> {
        let frames = field.list_or_empty()?;
        if frames.is_empty() {
            return Ok(None);
        }
        if let Some(&known) = self.stacks.get(&field.object) {
            return Ok(known);
        }
        let stack = self.reduce(frames)?;
        self.stacks.insert(field.object, stack);
        Ok(stack)
    }

    fn reduce(&mut self, frames: &[Object]) -> Result<Option<Stack>, Cause> {
        let (mut source, mut through, mut caller) = (None::<Frame>, None, None);
        let mut seeks_caller = false;
        for &frame in frames {
            let Some(frame) = self.frame(frame)? else {
                continue;
            };
            if source.is_none_or(|best| frame.owner < best.owner) {
                let inner = source.replace(frame);
                through = inner.filter(|it| it.owner == Owner::Library);
            }
            if frame.works_on_a_model || seeks_caller {
                caller = Some(frame.line);
                seeks_caller = frame.owner == Owner::Runtime;
            }
        }
        Ok(source.map(|source| Stack {
            source: source.line,
            through: through.map(|it| it.line),
            caller,
        }))
    }

    #[inline]
    fn frame(&mut self, object: Object) -> Result<Option<Frame>, Cause> {
        match self.frames.get(&object) {
            Some(&known) => Ok(known),
            None => self.read_frame(object),
        }
    }

    fn read_frame(&mut self, object: Object) -> Result<Option<Frame>, Cause> {
        let keys = ["filename", "line", "name"];
        let [file, line, function] = fields(self.pickle, object, "a frame", keys)?;
        let content @ (file, line, function) = (
            file.text().unwrap_or_default(),
            line.number().unwrap_or_default(),
            function.text().unwrap_or_default(),
        );
        let frame = *self.by_content.entry(content).or_insert_with(|| {
            let [file, function] = [file, function].map(String::from_utf8_lossy);
            let owner = code::owner(&file, line)?;
            self.lines.push(Line {
                file: name(&file),
                line,
                function: name(&function),
            });
            Some(Frame {
                line: LineId(self.lines.len() as u32 - 1),
                owner,
                works_on_a_model: code::works_on_a_model(&file),
            })
        });
        self.frames.insert(object, frame);
        Ok(frame)
    }
}

fn name(text: &str) -> String {
    show::shortened(&show::inert(text), MOST_NAME_CHARS)
}
