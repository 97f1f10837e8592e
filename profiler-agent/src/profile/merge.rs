//! Copies from one profile into another.

use super::{Edge, Frame, Function, Owner, Profile, SlowCall, Span, Stack, TracedCall};

const UNSEEN: u32 = u32::MAX;

/// Translates the indices of one profile into those of another, which gains only what is asked for.
pub struct Importer<'a> {
    /// The profile that is copied into.
    pub into: &'a mut Profile,
    from: &'a Profile,
    owners: Vec<u32>,
    functions: Vec<u32>,
    frames: Vec<u32>,
}

impl<'a> Importer<'a> {
    /// Starts with nothing copied.
    pub fn new(into: &'a mut Profile, from: &'a Profile) -> Self {
        Self {
            into,
            from,
            owners: vec![UNSEEN; from.owners.len()],
            functions: vec![UNSEEN; from.functions.len()],
            frames: vec![UNSEEN; from.frames.len()],
        }
    }

    /// The index of an owner.
    pub fn owner(&mut self, index: u32) -> u32 {
        let index = index as usize;
        if self.owners[index] == UNSEEN {
            let owner = self.from.owners[index].clone();
            self.owners[index] = self.into.owners.insert_full(owner).0 as u32;
        }
        self.owners[index]
    }

    /// The index of a function.
    pub fn function(&mut self, index: u32) -> u32 {
        let index = index as usize;
        if self.functions[index] == UNSEEN {
            let function = self.from.functions[index].clone();
            let module = self.from.modules[function.module as usize].clone();
            let module = self.into.modules.insert_full(module).0 as u32;
            let function = Function { module, ..function };
            self.functions[index] = self.into.functions.insert_full(function).0 as u32;
        }
        self.functions[index]
    }

    /// The index of a frame.
    pub fn frame(&mut self, index: u32) -> u32 {
        let index = index as usize;
        if self.frames[index] == UNSEEN {
            let frame = self.from.frames[index];
            let function = self.function(frame.function);
            let frame = Frame { function, ..frame };
            self.frames[index] = self.into.frames.insert_full(frame).0 as u32;
        }
        self.frames[index]
    }

    /// A stack.
    pub fn stack(&mut self, stack: &Stack) -> Stack {
        Stack {
            measure: self.measure(stack.measure),
            owner: self.owner(stack.owner),
            frames: stack.frames.iter().map(|&at| self.frame(at)).collect(),
            ..*stack
        }
    }

    /// A sample or a wait.
    pub fn span(&mut self, span: &Span) -> Span {
        Span {
            stack: self.stack(&span.stack),
            ..*span
        }
    }

    /// A traced call.
    pub fn call(&mut self, call: &TracedCall) -> TracedCall {
        TracedCall {
            owner: self.owner(call.owner),
            function: self.function(call.function),
            ..*call
        }
    }

    /// A slow call.
    pub fn slow_call(&mut self, call: &SlowCall) -> SlowCall {
        SlowCall {
            stack: self.stack(&call.stack),
            ..call.clone()
        }
    }

    fn measure(&mut self, index: u32) -> u32 {
        let measure = &self.from.measures[index as usize];
        let known = self.into.measures.get_index_of(measure);
        known.unwrap_or_else(|| self.into.measures.insert_full(measure.clone()).0) as u32
    }
}

impl Profile {
    /// Adds what `other` has of the owners that `keep` accepts, with its timeline if `timed`. Its
    /// totals are added whole.
    pub fn absorb(&mut self, other: &Self, timed: bool, keep: impl Fn(&Owner) -> bool) {
        let kept: Vec<bool> = other.owners.iter().map(keep).collect();
        let kept = |owner: u32| kept[owner as usize];
        self.totals += other.totals;
        let mut copy = Importer::new(self, other);
        for (stack, &weight) in other.stacks.iter().filter(|(stack, _)| kept(stack.owner)) {
            let stack = copy.stack(stack);
            *copy.into.stacks.entry(stack).or_default() += weight;
        }
        for (stack, &weight) in &other.traced_stacks {
            if kept(stack.owner) {
                let stack = copy.stack(stack);
                *copy.into.traced_stacks.entry(stack).or_default() += weight;
            }
        }
        for (stack, &operations) in other.operations.iter().filter(|(key, _)| kept(key.owner)) {
            let stack = copy.stack(stack);
            *copy.into.operations.entry(stack).or_default() += operations;
        }
        for (&(owner, function), &traced) in other.traced.iter().filter(|(key, _)| kept(key.0)) {
            let key = (copy.owner(owner), copy.function(function));
            *copy.into.traced.entry(key).or_default() += traced;
        }
        for (&owner, &time) in other.traced_ns.iter().filter(|(owner, _)| kept(**owner)) {
            let owner = copy.owner(owner);
            *copy.into.traced_ns.entry(owner).or_default() += time;
        }
        for (edge, &taken) in other.branches.iter().filter(|(edge, _)| kept(edge.owner)) {
            let edge = Edge {
                measure: copy.measure(edge.measure),
                owner: copy.owner(edge.owner),
                from: copy.frame(edge.from),
                to: copy.frame(edge.to),
            };
            *copy.into.branches.entry(edge).or_default() += taken;
        }
        if !timed {
            return;
        }
        let timeline = &other.timeline;
        copy.into.timeline.spans_left_out += timeline.spans_left_out;
        copy.into.timeline.calls_left_out += timeline.calls_left_out;
        for span in timeline.spans.iter().filter(|span| kept(span.stack.owner)) {
            let span = copy.span(span);
            copy.into.timeline.add_span(span);
        }
        for call in timeline.calls.iter().filter(|call| kept(call.owner)) {
            let call = copy.call(call);
            copy.into.timeline.add_call(call);
        }
        for call in timeline.slow.iter().filter(|call| kept(call.stack.owner)) {
            let call = copy.slow_call(call);
            copy.into.timeline.slow.push(call);
        }
    }
}
